# In the root of a clone: docker build -f tutorials/kubernetes/Dockerfile -t REGISTRY/orcalike-digits .
FROM python:3.11-slim-bookworm

# Spark needs Java and ps, and KubeRay's health checks need wget.
RUN apt-get update \
    && apt-get install -y --no-install-recommends openjdk-17-jre-headless procps wget \
    && rm -rf /var/lib/apt/lists/*

COPY pyproject.toml constraints.txt README.md /src/
COPY orcalike /src/orcalike
RUN pip install --no-cache-dir -c /src/constraints.txt /src scikit-learn

RUN useradd --create-home --uid 1000 ray
USER 1000
WORKDIR /home/ray
COPY tutorials/digits.py .
