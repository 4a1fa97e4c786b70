from emberfl_agent.main import main

main(prog_name="emberfl-agent")
