from graftrl.cli import main

main()
