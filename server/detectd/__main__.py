from detectd.cli import main

main()
