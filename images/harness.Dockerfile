# This image holds one harness's programs. A rollout pod mounts or copies them, so a task does not need an image
# for each harness. The whole image may be mounted at /.harness, so it must have /programs and /home.
ARG STAGE_IMAGE
FROM ${STAGE_IMAGE} AS build
# INSTALL is a recipe's [install] table, as JSON.
ARG INSTALL
USER 0
# The context holds the recipe's wheels.
WORKDIR /wheels-of-recipe
COPY . .
RUN python -m lorimer.harness.recipes.install "$INSTALL" /.harness/programs

FROM debian:12.12-slim
COPY --from=build /.harness/programs /programs
USER 1000
