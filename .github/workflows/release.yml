name: Release

on:
  push:
    tags: ["v*"]

permissions:
  contents: read

jobs:
  checks:
    uses: ./.github/workflows/ci.yml

  wheel:
    runs-on: ubuntu-24.04
    timeout-minutes: 10
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - name: The tag names this version
        run: test "$GITHUB_REF_NAME" = "v$(make --silent version)"
      - run: python -m pip install build && python -m build
      - uses: actions/upload-artifact@v4
        with:
          name: dist
          path: dist

  images:
    needs: [checks, wheel]
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    permissions:
      contents: read
      packages: write
    strategy:
      matrix:
        include:
          - {base: "vllm/vllm-openai:v0.24.0-ubuntu2404", name: v0.24.0}
          - {base: "vllm/vllm-openai:v0.24.0-cu129-ubuntu2404", name: v0.24.0-cu129}
          - {base: "vllm/vllm-openai:v0.35.0", name: v0.35.0}
          - {base: "vllm/vllm-openai:v0.36.0", name: v0.36.0}
          - {base: "vllm/vllm-openai-cpu:v0.24.0", name: v0.24.0-cpu}
    env:
      BASE_IMAGE: ${{ matrix.base }}
      BASE_NAME: ${{ matrix.name }}
    steps:
      - uses: actions/checkout@v4
      - name: Make room for the base image
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet /usr/local/.ghcup /opt/hostedtoolcache/CodeQL
      - name: Name the image
        run: echo "IMAGE=ghcr.io/${GITHUB_REPOSITORY,,}:${GITHUB_REF_NAME#v}-$BASE_NAME" >> "$GITHUB_ENV"
      - run: make image check
      - name: Push
        env:
          TOKEN: ${{ github.token }}
        run: |
          echo "$TOKEN" | docker login ghcr.io --username "$GITHUB_ACTOR" --password-stdin
          docker push "$IMAGE"

  publish:
    needs: images
    runs-on: ubuntu-24.04
    timeout-minutes: 10
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v4
        with:
          name: dist
          path: dist
      - env:
          GH_TOKEN: ${{ github.token }}
        run: gh release create "$GITHUB_REF_NAME" dist/* --repo "$GITHUB_REPOSITORY" --verify-tag --generate-notes
