# The daemon's image, for deploy/daemonset.yml: docker build -f deploy/Dockerfile -t hangsafe .
FROM python:3.13-bookworm AS build
COPY . /source
RUN pip wheel --wheel-dir /wheels /source

FROM python:3.13-slim-bookworm
RUN --mount=from=build,source=/wheels,target=/wheels pip install --no-cache-dir --no-index --find-links /wheels hangsafe
ENV HANGSAFE_REPORT_DIR=/var/log/hangsafe
EXPOSE 9787
ENTRYPOINT ["hangsafe"]
CMD ["watchdog", "--listen", "0.0.0.0:9787"]
