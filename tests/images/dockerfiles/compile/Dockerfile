ARG BASE=base
FROM ${BASE} AS tools
RUN apt-get update && apt-get install -y --no-install-recommends gcc libc6-dev make

FROM tools AS build
WORKDIR /src
COPY src/*.c src/Makefile ./
RUN make -j2 install DESTDIR=/out

FROM $BASE
COPY --from=build /out/ /
COPY --from=build /src/hello /usr/local/bin/again
RUN ldconfig
ENTRYPOINT ["hello"]
CMD ["world"]
