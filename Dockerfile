ARG BASE_IMAGE=python:3.11-slim

FROM ${BASE_IMAGE} AS build
ENV PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1 PIP_PYTHON=/opt/knnserve/bin/python
WORKDIR /src

# The dependencies change less often than the source, so they have a layer of their own.
COPY pyproject.toml constraints.txt ./
RUN python -m venv --without-pip /opt/knnserve \
 && python -c "import tomllib; p = tomllib.load(open('pyproject.toml', 'rb'))['project']; extras = p['optional-dependencies']; print(*p['dependencies'], *extras['grpc'], *extras['postgres'], *extras['text'], sep='\n')" >requirements.txt \
 && python -m pip install -q -c constraints.txt -r requirements.txt

COPY . .
# The wheel omits `app.main` and `training`, whose names could collide with other packages'.
RUN python -m pip install -q --no-deps . \
 && /opt/knnserve/bin/knnserve train -o /opt/knnserve/wine.joblib \
 && /opt/knnserve/bin/python deploy/image/compile_kernels.py \
 && cp deploy/image/healthcheck.py /opt/knnserve/ \
 && cp --parents app/main.py training/__main__.py /opt/knnserve/lib/python3*/site-packages/ \
 && chmod -R a+rX /opt/knnserve

FROM ${BASE_IMAGE}
# The slim images have no bytecode for the standard library, and this user cannot cache any.
RUN useradd --uid 10001 --user-group --no-create-home --shell /usr/sbin/nologin knnserve \
 && python -m compileall -q -j 0 -x '/(site-packages|tests?|idlelib|lib2to3|tkinter|turtledemo)/' \
    "$(python -c 'import sysconfig; print(sysconfig.get_path("stdlib"))')"
COPY --from=build /opt/knnserve /opt/knnserve
# If the CPU differs from the builder's, kernels compile at start-up and are cached in /tmp if writable.
ENV PATH=/opt/knnserve/bin:$PATH \
    NUMBA_CACHE_DIR=/tmp/numba \
    KNNSERVE_HOST=0.0.0.0 \
    KNNSERVE_DEFAULT_MODEL=/opt/knnserve/wine.joblib
# SageMaker inference pipelines require this declaration that SAGEMAKER_BIND_TO_PORT is honoured.
LABEL com.amazonaws.sagemaker.capabilities.accept-bind-to-port=true
USER 10001:10001
WORKDIR /models
EXPOSE 8000 8001 8080
# The start period allows for that compilation on a small share of a core.
HEALTHCHECK --interval=10s --timeout=5s --start-period=300s \
    CMD ["python", "-I", "/opt/knnserve/healthcheck.py"]
ENTRYPOINT ["knnserve"]
CMD ["serve"]
