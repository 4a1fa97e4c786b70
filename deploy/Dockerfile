# The aggregator. In a clone: docker build --file deploy/Dockerfile --tag emberfl .
FROM python:3.11-slim
RUN --mount=type=bind,target=/source \
    pip install --no-cache-dir --constraint /source/constraints.txt '/source[server,postgres,s3]' \
    && useradd --system --uid 8470 emberfl \
    && install --directory --owner emberfl --mode 700 /state
USER emberfl
ENV EMBERFL_PROFILE=/state/operator.json
VOLUME /state
EXPOSE 8470
ENTRYPOINT ["emberfl", "serve", "--state", "/state"]
