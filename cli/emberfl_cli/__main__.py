from emberfl_cli.main import main

main(prog_name="emberfl")
