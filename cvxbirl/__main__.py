from cvxbirl.cli.app import main

main()
