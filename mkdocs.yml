site_name: temporal-threads
site_description: Structured threads, channels, fan-outs and distributed locks for Temporal workflows
site_dir: site
# Links then work when the site is opened from disk, with no web server.
use_directory_urls: false

strict: true
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

hooks: [docs/outside_files.py]
exclude_docs: |
  *.py
  __pycache__/
not_in_nav: |
  /outside/

theme:
  name: material
  font: false
  features: [navigation.tabs, navigation.sections, navigation.footer, content.code.copy]

markdown_extensions:
  - toc: {permalink: true, toc_depth: 3}
  - pymdownx.highlight
  - pymdownx.superfences:
      custom_fences:
        - name: mermaid
          class: mermaid
          format: !!python/name:pymdownx.superfences.fence_code_format

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [sdk, dev-server]
          options:
            heading_level: 3
            filters: ["!^_"]
            inherited_members: true
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_full_path: false
            show_root_heading: true
            show_signature_annotations: true
            show_source: false

nav:
  - Home: README.md
  - Tutorial: tutorial.md
  - Guides:
      - guides/setup.md
      - Workflows:
          - guides/threads.md
          - guides/variables.md
          - guides/channels.md
          - guides/interrupts.md
          - guides/long-lived.md
      - Many items:
          - guides/fan-out.md
          - guides/pipelines.md
          - guides/rate-limits.md
      - Locks:
          - guides/locks.md
          - guides/locks-from-scripts.md
          - guides/lab.md
          - guides/deadlocks.md
          - guides/benchmark-jobs.md
      - Testing and running:
          - guides/testing.md
          - guides/command-line.md
          - guides/dev-server.md
          - guides/observing.md
          - guides/production.md
      - Changing the library:
          - guides/contributing/development.md
          - guides/contributing/compatibility.md
          - guides/contributing/lock-testing.md
  - Concepts:
      - concepts/structure.md
      - concepts/leases.md
      - concepts/glossary.md
      - concepts/names.md
      - concepts/architecture.md
  - Reference:
      - Python:
          - reference/threads.md
          - reference/channels.md
          - reference/fan-out.md
          - reference/locks.md
          - reference/errors.md
          - reference/plugin.md
          - reference/testing.md
      - reference/command-line.md
      - reference/limits.md
      - reference/speed.md
      - reference/lock-protocol.md
      - Changelog: outside/CHANGELOG.md
