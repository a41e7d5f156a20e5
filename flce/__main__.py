from flce.bench.cli import main

raise SystemExit(main())
