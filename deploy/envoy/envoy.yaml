# Envoy in front of batchloom replicas. The name `replica` must resolve to all of them.
# There is no admin listener, since whoever reaches one can stop the proxy.

# Envoy closes a connection on which many calls are cancelled, which would fail the other calls on it. Timeouts and
# cancellations are ordinary here, so this and stream_reset_* below are raised. Lower them for untrusted clients.
layered_runtime:
  layers:
    - name: static
      static_layer: {overload.premature_reset_total_stream_count: 1000000000}

# The buffers below are large, so their total is bounded: near 2 GiB the largest are dropped and new calls refused.
overload_manager:
  refresh_interval: 0.05s
  buffer_factory_config: {minimum_account_to_track_power_of_two: 20}
  resource_monitors:
    - name: envoy.resource_monitors.fixed_heap
      typed_config:
        "@type": type.googleapis.com/envoy.extensions.resource_monitors.fixed_heap.v3.FixedHeapConfig
        max_heap_size_bytes: 2147483648
  actions:
    - name: envoy.overload_actions.reset_high_memory_stream
      triggers: [{name: envoy.resource_monitors.fixed_heap, scaled: {scaling_threshold: 0.8, saturation_threshold: 0.95}}]
    - name: envoy.overload_actions.stop_accepting_requests
      triggers: [{name: envoy.resource_monitors.fixed_heap, threshold: {value: 0.95}}]

static_resources:
  listeners:
    - name: grpc
      address:
        socket_address: {address: 0.0.0.0, port_value: 8500}
      # Envoy drops a reply that it is holding back for a full buffer when the replica closes an aged or draining
      # connection. So a slow client's buffers have room for a whole reply of --max-message-bytes.
      per_connection_buffer_limit_bytes: 1073741824
      filter_chains:
        - filters:
            - name: envoy.filters.network.http_connection_manager
              typed_config:
                "@type": type.googleapis.com/envoy.extensions.filters.network.http_connection_manager.v3.HttpConnectionManager
                stat_prefix: batchloom
                codec_type: HTTP2
                # A client keeps its stream open between calls. Pings, not idleness, find the clients that have gone.
                stream_idle_timeout: 0s
                http2_protocol_options:
                  connection_keepalive: &pings {interval: 20s, timeout: 20s}
                  initial_stream_window_size: 285212672 # 272 MiB. It is also the size of a call's buffer.
                  initial_connection_window_size: 1073741824
                  max_concurrent_streams: 100000 # With the default of 1,024, a larger batch could never fill.
                  max_outbound_frames: 1000000
                  stream_reset_burst: 1000000
                  stream_reset_rate: 1000000
                route_config:
                  virtual_hosts:
                    - name: batchloom
                      domains: ["*"]
                      routes:
                        # Batch, Unbatch and UnbatchGrad meet in one replica's memory.
                        - match:
                            prefix: /
                            headers: [{name: batchloom-shared-name, present_match: true}]
                          route:
                            cluster: by_shared_name
                            timeout: 0s # The caller's deadline is the only one.
                            hash_policy: [{header: {header_name: batchloom-shared-name}}]
                        - match: {prefix: /}
                          route:
                            cluster: any_replica
                            timeout: 0s
                            # Only what no replica has seen: a user's op may have side effects.
                            retry_policy:
                              retry_on: connect-failure,refused-stream
                              num_retries: 2
                              host_selection_retry_max_attempts: 3
                              retry_host_predicate:
                                - name: envoy.retry_host_predicates.previous_hosts
                                  typed_config:
                                    "@type": type.googleapis.com/envoy.extensions.retry.host.previous_hosts.v3.PreviousHostsPredicate
                http_filters:
                  - name: envoy.filters.http.router
                    typed_config:
                      "@type": type.googleapis.com/envoy.extensions.filters.http.router.v3.Router

  clusters:
    - name: any_replica
      lb_policy: LEAST_REQUEST # An open stream counts as a request, so a new replica draws the next streams.
      type: STRICT_DNS
      dns_lookup_family: V4_PREFERRED
      connect_timeout: 1s
      ignore_health_on_host_removal: true
      load_assignment:
        cluster_name: any_replica
        endpoints: &replicas
          - lb_endpoints:
              - endpoint:
                  address:
                    socket_address: {address: replica, port_value: 8500}
      health_checks: &readiness
        - grpc_health_check: {service_name: readiness}
          interval: 0.5s
          no_traffic_interval: 0.5s # The default of a minute would hide a new replica for that long.
          timeout: 2s
          healthy_threshold: 1
          unhealthy_threshold: 3 # For timeouts. NOT_SERVING counts at once.
      common_lb_config: &never_panic
        healthy_panic_threshold: {value: 0} # Otherwise unready replicas get calls while they are the majority.
      # Overload is the replicas' to answer, with pushback. Envoy's own limits would refuse from 1,024 calls on.
      circuit_breakers: &wide_limits
        thresholds: [{max_requests: 100000, max_pending_requests: 100000, max_retries: 100000}]
      typed_extension_protocol_options: &http2
        envoy.extensions.upstreams.http.v3.HttpProtocolOptions:
          "@type": type.googleapis.com/envoy.extensions.upstreams.http.v3.HttpProtocolOptions
          explicit_http_config:
            http2_protocol_options:
              connection_keepalive: *pings
              # A replica closes an aged connection once it has written its last reply. A window update that reaches it
              # then resets the connection and loses that reply's end, so these are too wide for one reply to need any.
              initial_stream_window_size: 1073741824
              initial_connection_window_size: 2147483647
              max_concurrent_streams: 100000

    - name: by_shared_name
      lb_policy: RING_HASH
      type: STRICT_DNS
      dns_lookup_family: V4_PREFERRED
      connect_timeout: 1s
      ignore_health_on_host_removal: true
      load_assignment:
        cluster_name: by_shared_name
        endpoints: *replicas
      health_checks: *readiness
      common_lb_config: *never_panic
      circuit_breakers: *wide_limits
      typed_extension_protocol_options: *http2
