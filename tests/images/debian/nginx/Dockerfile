FROM base
RUN apt-get update && apt-get install -y --no-install-recommends nginx-light \
 && ln -sf /dev/stdout /var/log/nginx/access.log && ln -sf /dev/stderr /var/log/nginx/error.log \
 && sed -i /try_files/d /etc/nginx/sites-available/default
COPY entrypoint /
ENTRYPOINT ["/entrypoint"]
STOPSIGNAL SIGQUIT
CMD ["nginx", "-g", "daemon off;"]
