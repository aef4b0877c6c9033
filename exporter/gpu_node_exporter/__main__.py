from gpu_node_exporter.cli import main

raise SystemExit(main())
