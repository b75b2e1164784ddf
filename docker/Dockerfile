FROM python:3.14.8-slim-trixie

ENV PIP_NO_CACHE_DIR=1 \
    PIP_DISABLE_PIP_VERSION_CHECK=1 \
    PYTHONUNBUFFERED=1 \
    MLFLOW_DISABLE_TELEMETRY=true \
    NUMBA_CACHE_DIR=/work/.chirpmark/kernels \
    MPLCONFIGDIR=/work/.chirpmark/matplotlib

WORKDIR /opt/chirpmark
COPY docker/requirements.txt ./
RUN pip install --no-deps -r requirements.txt

COPY pyproject.toml README.md LICENSE ./
COPY conf conf
COPY src src
RUN pip install --no-deps --no-build-isolation . \
    && useradd --create-home --uid 1000 chirpmark \
    && install -d -o chirpmark -g chirpmark /work

USER 1000
WORKDIR /work
ENTRYPOINT ["chirpmark"]
CMD ["train"]
