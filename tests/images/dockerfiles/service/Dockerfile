FROM base
MAINTAINER Nobody <nobody@example.test>
LABEL org.opencontainers.image.title="A service" version=1
RUN printf '#!/bin/sh\nexit 101\n' >/usr/sbin/policy-rc.d && chmod +x /usr/sbin/policy-rc.d \
 && apt-get update && apt-get install -y --no-install-recommends curl nginx-light \
 && ln -sf /dev/null /var/log/nginx/access.log && rm -r /var/www/html
ENV PORT 8000
ADD site.tar.gz /var/www/html/
COPY --chown=33 site /var/www/copy
COPY ["entrypoint", "entrypoint.d", "/opt/my service/"]
RUN sed -i "s/80 default_server/$PORT/; /\[::\]/d" /etc/nginx/sites-available/default
VOLUME /var/cache/nginx
EXPOSE $PORT 9000-9001/udp
STOPSIGNAL SIGQUIT
HEALTHCHECK --interval=1m30s --retries=2 CMD curl -f localhost:$PORT
ONBUILD RUN echo later
ENTRYPOINT ["/opt/my service/entrypoint"]
CMD ["curl", "-sS", "localhost:8000"]
