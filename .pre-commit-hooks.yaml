- id: rewritelang-fmt
  name: rewritelang fmt
  description: Lay rule files out in the canonical way.
  entry: rewritelang fmt
  language: python
  files: \.rw$

- id: rewritelang-check
  name: rewritelang check
  description: Find mistakes in rules, and run their examples.
  entry: rewritelang check
  language: python
  files: \.rw$
  require_serial: true # the files are checked as one set
