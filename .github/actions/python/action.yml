name: Python
description: Installs the pinned dependencies, with PyTorch's CPU build.

runs:
  using: composite
  steps:
    - uses: actions/setup-python@v6
      with:
        python-version: "3.11"
        cache: pip
        cache-dependency-path: constraints.txt
    - shell: bash
      run: |
        pip install --no-deps --index-url https://download.pytorch.org/whl/cpu "$(grep '^torch==' constraints.txt)"
        pip install --constraint constraints.txt --editable '.[dev]'
