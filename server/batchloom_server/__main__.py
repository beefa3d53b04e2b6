from batchloom_server.cli.main import main

main(prog_name="batchloom")
