FROM rust:1-bookworm AS build
WORKDIR /source
COPY . .
RUN cargo build --release --locked -p pagepass-cli

FROM debian:bookworm-slim
# For downloads and ACME.
COPY --from=build /etc/ssl/certs/ca-certificates.crt /etc/ssl/certs/
COPY --from=build /source/target/release/pagepass /usr/local/bin/
USER 65532:65532
EXPOSE 8080
ENTRYPOINT ["pagepass"]
CMD ["serve", "/srv", "--listen", ":8080"]
