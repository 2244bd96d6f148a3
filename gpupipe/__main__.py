from gpupipe.cli import main

main()
