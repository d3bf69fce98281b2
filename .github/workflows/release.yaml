# From a tag such as v0.2.0, build the wheels and the images, and draft a release with the wheels.
# The images are pushed only if the repository has the variable IMAGE_REPOSITORY, and the secrets
# IMAGE_USER and IMAGE_PASSWORD.
name: release

on:
  push:
    tags: ["v*"]

permissions:
  contents: read

jobs:
  wheels:
    runs-on: ubuntu-24.04
    # The wheels need a glibc that is at least as new as this image's, 2.34.
    container: nvidia/cuda:12.8.1-devel-rockylinux9
    steps:
      - run: dnf install --assumeyes cmake gcc-toolset-13 git make python3.11
      # The system's own assembler is too old for some of the CPUs.
      - run: echo /opt/rh/gcc-toolset-13/root/usr/bin >> "$GITHUB_PATH"
      - uses: actions/checkout@v4
      - name: Check that the tag is the version
        run: grep --fixed-strings --line-regexp "version = \"${GITHUB_REF_NAME#v}\"" pyproject.toml
      - run: make wheel PYTHON=python3.11 ARGS=--cuda
      - uses: actions/upload-artifact@v4
        with:
          name: wheels
          path: dist/*.whl

  install:
    needs: wheels
    runs-on: ubuntu-24.04
    container: python:3.11-slim # it has no compiler
    steps:
      - uses: actions/download-artifact@v4
        with:
          name: wheels
      - run: "pip install --only-binary :all: ./*.whl"
      - run: slotpool --version && slotpool --list-devices

  images:
    runs-on: ubuntu-24.04
    strategy:
      matrix:
        flavour: [cpu, cuda]
    env:
      FLAVOUR: ${{ matrix.flavour }}
      IMAGE: ${{ vars.IMAGE_REPOSITORY || 'slotpool' }}:${{ github.ref_name }}-${{ matrix.flavour }}
    steps:
      - uses: actions/checkout@v4
      - run: docker build --file "deploy/docker/Dockerfile.$FLAVOUR" --tag "$IMAGE" .
      - run: docker run --rm "$IMAGE" --list-devices
      - if: vars.IMAGE_REPOSITORY != ''
        env:
          IMAGE_USER: ${{ secrets.IMAGE_USER }}
          IMAGE_PASSWORD: ${{ secrets.IMAGE_PASSWORD }}
        run: |
          echo "$IMAGE_PASSWORD" | docker login --username "$IMAGE_USER" --password-stdin "${IMAGE%%/*}"
          docker push "$IMAGE"

  release:
    needs: [install, images]
    runs-on: ubuntu-24.04
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v4
        with:
          name: wheels
      - env:
          GH_TOKEN: ${{ github.token }}
        run: gh release create "$GITHUB_REF_NAME" --repo "$GITHUB_REPOSITORY" --draft --notes "See CHANGELOG.md." ./*.whl
