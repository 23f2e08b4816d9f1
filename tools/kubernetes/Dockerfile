# The image of the replicas. Its context has the static binary, and the authorities by which it trusts registries.
FROM scratch
COPY cloison /usr/bin/cloison
COPY ca-certificates.crt /etc/ssl/certs/ca-certificates.crt
USER 65532:65532
ENTRYPOINT ["/usr/bin/cloison"]
