from tokenferry.cli import main

main()
