ARG BASE=python:3.14-slim-trixie

FROM $BASE AS build
ENV PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1
WORKDIR /src
# The dependencies come first, so that a change to the source reuses their layer.
COPY requirements/runtime.lock requirements/
RUN python -m venv --without-pip /opt/batchloom \
 && python -m pip --python /opt/batchloom/bin/python install --only-binary :all: --no-deps -r requirements/runtime.lock
COPY pyproject.toml README.md ./
COPY proto proto
COPY server server
COPY client client
RUN python -m pip --python /opt/batchloom/bin/python install --no-deps .
# Compiles the kernels into the installed package, from where any user can load them.
RUN /opt/batchloom/bin/python -c "from batchloom_server.ops import kernels; kernels.warm_up()"

FROM $BASE
COPY --from=build /opt/batchloom /opt/batchloom
# A new volume takes its owner from the directory that it covers.
RUN install -d -o 10001 -g 10001 /run/batchloom
ENV PATH=/opt/batchloom/bin:$PATH
# A number, so that Kubernetes can tell that it is not root.
USER 10001:10001
EXPOSE 8500 8501
HEALTHCHECK --interval=10s --timeout=5s --start-period=30s CMD ["batchloom", "health"]
ENTRYPOINT ["batchloom"]
CMD ["serve"]
