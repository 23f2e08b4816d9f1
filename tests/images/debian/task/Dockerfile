FROM base
RUN apt-get update && apt-get install -y --no-install-recommends iputils-ping sudo
RUN useradd -mu 1500 -G sudo agent && echo 'agent ALL=(ALL) NOPASSWD:ALL' >/etc/sudoers.d/agent \
 && rm -r /usr/share/perl5 /var/lib/apt/lists && mkdir /var/lib/apt/lists
