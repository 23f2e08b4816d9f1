FROM base
RUN apt-get update && apt-get install -y --no-install-recommends git
ENV GIT_AUTHOR_NAME=A GIT_AUTHOR_EMAIL=a@example.test GIT_AUTHOR_DATE="1700000000 +0000" \
    GIT_COMMITTER_NAME=A GIT_COMMITTER_EMAIL=a@example.test GIT_COMMITTER_DATE="1700000000 +0000"
COPY make-history /usr/local/bin/
RUN make-history /srv/origin
RUN git clone -q /srv/origin /testbed
WORKDIR /testbed
SHELL ["/bin/bash", "-euo", "pipefail", "-c"]
RUN git reset -q --hard HEAD~ && git remote remove origin && git reflog expire --expire=now --all && git gc -q --prune=now
RUN rm -r /srv/origin /usr/share/{common-licenses,bash-completion} /etc/debian_version \
 && mkdir /usr/share/common-licenses && echo none >/usr/share/common-licenses/README \
 && mv /usr/share/perl5 /usr/share/perl5.old && ln -s perl5.old /usr/share/perl5 \
 && ln -s /testbed/run /etc/debian_version && ln /etc/issue /etc/issue.old && mkfifo /testbed/.git/pipe
RUN chmod -R go+w /testbed && chown -R 1000:1000 /testbed/lib && chmod u-s /bin/su && chmod 700 /usr/games
CMD echo $(git log --format=%s) $(git status --short) $(./run)
