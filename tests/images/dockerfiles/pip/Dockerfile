FROM base
ENV PIP_DISABLE_PIP_VERSION_CHECK=1 \
    VIRTUAL_ENV=/opt/venv
ENV PATH="$VIRTUAL_ENV/bin:$PATH"
RUN apt-get update && apt-get install -y --no-install-recommends python3-venv && apt-get clean
RUN python3 -m venv $VIRTUAL_ENV
WORKDIR /app
COPY setup.py ./
COPY . .
RUN pip install --no-cache-dir --no-index --no-build-isolation . && pip uninstall -y setuptools
CMD ["tool"]
