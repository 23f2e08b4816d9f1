FROM base
ARG DEBIAN_FRONTEND=noninteractive
RUN apt-get update \
 && apt-get install -y --no-install-recommends \
      ca-certificates \
      # It has a file capability.
      iputils-ping \
      jq sudo \
 && rm -rf /var/lib/apt/lists/*
ARG UID=1500
RUN groupadd -g 2000 team && useradd -m -u $UID -G team,sudo -s /bin/bash agent \
 && echo 'agent ALL=(ALL) NOPASSWD:ALL' >/etc/sudoers.d/agent && chmod 440 /etc/sudoers.d/agent
RUN install -d -o agent -g team -m 2775 /task
COPY --chown=agent:team task.json /task/
USER agent
# The user may not enter it, but starts there.
WORKDIR /root
RUN pwd >/task/start
WORKDIR /task
RUN jq -r .name task.json >name && sudo apt-get purge -y jq && sudo apt-get autoremove -y
CMD echo $(id -un) $(sudo id -un) $(cat name) $(/sbin/getcap /bin/ping)
