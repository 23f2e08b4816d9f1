FROM base
RUN mkdir /etc/postgresql-common && echo 'create_main_cluster = false' >/etc/postgresql-common/createcluster.conf \
 && apt-get update && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends gosu postgresql
ENV PATH=/usr/lib/postgresql/15/bin:$PATH PGDATA=/var/lib/postgresql/data
RUN install -d -m 1777 $PGDATA
VOLUME /var/lib/postgresql/data
COPY entrypoint /usr/local/bin/
ENTRYPOINT ["entrypoint"]
STOPSIGNAL SIGINT
CMD ["postgres"]
