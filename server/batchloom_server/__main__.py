from batchloom_server.cli import main

main(prog_name="batchloom")
