# An engine's image with kvside's Python package. The context is the directory of the wheels from tools/wheel:
#   docker build -t vllm-kvside -f deploy/engine.Containerfile "$(dirname "$(tools/wheel | tail -n 1)")"
# For another engine, add --build-arg BASE=IMAGE. Its python3 must be the engine's, and have pip.
ARG BASE=docker.io/vllm/vllm-openai:v0.32.0
FROM $BASE

COPY kvside-*.whl /tmp/kvside/
# The wheel needs no other package, so nothing of the engine's changes. pip picks the wheel that fits the machine.
RUN PIP_BREAK_SYSTEM_PACKAGES=1 python3 -m pip install --no-cache-dir --no-index --find-links /tmp/kvside kvside \
 && rm -r /tmp/kvside && python3 -c 'import kvside'
