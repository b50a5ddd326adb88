FROM rust:1.95-bookworm AS build
WORKDIR /source
COPY . .
RUN cargo build --release --locked --bin abreast

FROM debian:bookworm-slim
# The machine's CAs are for an issuer of tokens.
COPY --from=build /etc/ssl/certs/ca-certificates.crt /etc/ssl/certs/
COPY --from=build /source/target/release/abreast /usr/bin/
# The user and the volume are those of Kafka's image. The default of log.dirs is `data` in the working directory.
RUN install -d -o 1000 -g 1000 /var/lib/kafka/data
USER 1000:1000
WORKDIR /var/lib/kafka
VOLUME /var/lib/kafka/data
EXPOSE 9092 9092/udp
ENTRYPOINT ["abreast"]
CMD ["serve"]
