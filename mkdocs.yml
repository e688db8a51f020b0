# The manual as a site. `./dev docs` builds it, and any warning fails the build.
site_name: anyverbs
site_description: A software RDMA NIC, with C++ and Python APIs
site_dir: build/docs
strict: true
use_directory_urls: false  # So that the pages also open straight from the disk.

exclude_docs: |
  /site/*
  !/site/manual.*
not_in_nav: /repository/
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false  # The site asks nothing of any other host.
  icon:
    logo: material/swap-horizontal-bold
  features:
    - content.code.copy
    - navigation.footer
    - navigation.tabs
    - navigation.sections
    - search.highlight
    - toc.follow
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
      toggle: {icon: material/weather-night, name: Switch to dark}
    - media: "(prefers-color-scheme: dark)"
      scheme: slate
      toggle: {icon: material/weather-sunny, name: Switch to light}
extra_css: [site/manual.css]
extra_javascript: [site/manual.js]

markdown_extensions:
  - attr_list
  - md_in_html
  - tables
  - pymdownx.highlight:
      pygments_lang_class: true
  - pymdownx.superfences
  - toc:
      permalink: true
      slugify: !!python/object/apply:pymdownx.slugs.slugify {kwds: {case: lower}}  # As GitHub does.

hooks:
  - docs/site/repository.py
  - docs/site/python_reference.py
  - docs/site/cpp_reference.py
watch: [include, python/anyverbs]

plugins:
  - search:
      separator: '[\s,:;!=\[\]()"`/-]+|\.(?!\d)'
  - mkdocstrings:
      handlers:
        python:
          paths: [python]
          options:
            allow_inspection: false  # It reads the stub, so nothing is compiled.
            extensions: [docs/site/python_model.py]
            docstring_style: null
            filters: ["!^_", "^__(len|getitem|iter|aiter|await|bytes|contains)__$"]
            line_length: 100  # ruff does the wrapping.
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_if_no_docstring: true
            show_root_heading: true
            show_signature_annotations: true
            show_source: false
            show_symbol_type_heading: true
            signature_crossrefs: true

nav:
  - Home:
      - Welcome: index.md
      - README: repository/README.md
      - install.md
      - tested.md
      - performance.md
      - repository/CHANGELOG.md
  - Test an RDMA program:
      - Start here: start-testing.md
      - Find faults:
          - debugging.md
          - traffic.md
      - Run many hosts:
          - cluster.md
          - network.md
          - machine.md
      - What the software NIC does:
          - compatibility.md
          - differences.md
          - verbs.md
          - connection-manager.md
          - mlx5.md
          - devx.md
          - efa.md
          - gpu.md
          - security.md
  - Write Python or C++:
      - Start here: start-api.md
      - Languages:
          - python-tutorial.md
          - python.md
          - pyverbs.md
          - cpp.md
      - Parts of the API:
          - connection.md
          - endpoint.md
          - ethernet.md
          - triggered.md
      - Examples: repository/examples/index.md
  - Work on anyverbs:
      - Start here: start-contributing.md
      - repository/CONTRIBUTING.md
      - architecture.md
      - testing.md
      - reliability.md
      - kit.md
  - How-to:
      - how-to.md
      - recipes-ai.md
      - recipes-hpc.md
  - Reference:
      - Command:
          - The anyverbs command: command.md
          - anyverbs bench: bench.md
      - Python:
          - All names: reference/python.md
          - reference/python/connections.md
          - reference/python/devices.md
          - reference/python/memory.md
          - reference/python/queues.md
          - reference/python/endpoint.md
          - reference/python/errors.md
          - reference/python/testing.md
          - reference/python/cm.md
          - reference/python/mlx5.md
          - reference/python/efa.md
          - reference/python/ethernet.md
          - reference/python/triggered.md
      - C++:
          - All names: reference/cpp.md
  - Glossary: glossary.md
