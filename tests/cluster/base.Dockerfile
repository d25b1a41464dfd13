# Stands in for debian:bookworm-slim, and for the image that holds each pod's namespaces open.
FROM scratch
ADD debian.tar /
# Like its machine, a build may reach packages through a mirror with its own authority.
COPY ca-certificates.crt /etc/build-authorities.crt
ENV PIP_CERT=/etc/build-authorities.crt SSL_CERT_FILE=/etc/build-authorities.crt
CMD ["/bin/sleep", "infinity"]
