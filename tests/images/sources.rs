//! Debian's docker-registry on loopback, and the images and archives of Docker, buildah, Podman and skopeo. cloison runs as
//! an ordinary user. `sources/functions.sh` has what the scripts call.

use crate::machine::Machine;

const FILES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/images");

#[track_caller]
fn check(engine: &str, script: &str, expected: &[&str]) {
    let machine = Machine::start(engine, "runc");
    let printed = machine.shell(&format!("files={FILES}; . $files/sources/functions.sh\n{script}"));
    assert_eq!(printed.lines().collect::<Vec<_>>(), expected, "\n{printed}");
}

#[test]
fn images_go_between_docker_and_cloison() {
    let script = r#"registry 5000; build_with docker made
        docker tag made localhost:5000/made; quietly docker push localhost:5000/made
        id=$(docker inspect -f '{{.Id}}' made)
        same $id $(ours image pull -q localhost:5000/made)
        docker_tree made >expected; our_tree localhost:5000/made | diff expected -
        grep -c 'secret\|stale' expected || true
        ours image inspect localhost:5000/made | grep -q "$(docker inspect -f '{{index .RepoDigests 0}}' made | cut -d@ -f2)"

        docker save made box | gzip >docker.tar.gz; forget; ours image load -i docker.tar.gz | sort
        ours image push -q made localhost:5000/back >/dev/null; ours image save made >ours.tar
        quietly docker rmi -f $id; quietly docker pull localhost:5000/back
        docker_tree $id | diff expected -
        quietly docker rmi -f $id; docker load -qi ours.tar; docker run --rm made"#;
    check(
        "docker",
        script,
        &["0", "Loaded image: box:latest", "Loaded image: made:latest", "Loaded image: made:latest", "new"],
    );
}

#[test]
fn a_debian_tree_equals_dockers() {
    let script = r#"quietly docker import $($files/dockerfiles/make-debian)/base.tar base
        printf '%s\n' 'FROM base' 'RUN useradd -m a && rm -r /usr/share/perl5 /var/lib/apt && mkdir /var/lib/apt' |
            quietly docker build -t debian -
        docker save debian | ours image load
        docker_tree debian >expected; our_tree debian | diff expected -
        (($(wc -l <expected) > 3000)); grep -c '^./usr/bin/passwd f 4755 0:0' expected"#;
    check("docker", script, &["Loaded image: debian:latest", "1"]);
}

#[test]
fn what_buildah_podman_and_skopeo_write_is_read() {
    let script = r#"registry 5000; build_with buildah made; id=sha256:$(podman inspect -f '{{.Id}}' made)
        takes() { forget; same $id $(ours image pull -q $1); our_tree $id | diff expected -; }
        mounted_tree made >expected
        for format in gzip zstd zstd:chunked; do
            rm -rf /var/lib/containers/cache; name=localhost:5000/${format/:/-}
            quietly podman push --tls-verify=false --compression-format $format made $name; takes $name
            skopeo inspect --raw --tls-verify=false docker://$name | grep -o 'tar+[a-z]*' | sort -u
        done
        quietly skopeo copy containers-storage:localhost/made oci:layout:tag; takes oci:layout:tag
        quietly skopeo copy oci:layout:tag oci-archive:oci.tar:made:1; chmod a+r oci.tar; takes oci-archive:oci.tar
        podman save -q made >podman.tar; takes docker-archive:podman.tar
        forget; ours image load <oci.tar; ours image load <podman.tar

        rm -rf /var/lib/containers/cache; other=$(buildah from --arch arm64 scratch); quietly buildah commit $other arm
        quietly buildah manifest create list arm made
        for format in oci v2s2; do
            quietly buildah manifest push --tls-verify=false --all --format $format list docker://localhost:5000/list:$format
            forget; our_tree $(ours image pull -q localhost:5000/list:$format) | diff expected -
        done"#;
    let loaded = ["Loaded image: made:1", "Loaded image: localhost/made:latest"];
    check("podman", script, &[&["tar+gzip", "tar+zstd", "tar+zstd"][..], &loaded].concat());
}

#[test]
fn podman_and_skopeo_read_what_is_saved_and_pushed() {
    let script = r#"registry 5000; build_with buildah made; id=$(podman inspect -f '{{.Id}}' made)
        podman save -q made | ours image load >/dev/null; ours image save localhost/made >saved.tar
        for source in docker-archive:saved.tar oci-archive:saved.tar; do
            rm -rf copy; quietly skopeo copy $source dir:copy; test -f copy/$id
        done
        quietly podman rmi -f $id; podman load -qi saved.tar; podman run --rm --network none $id
        pinned=$(ours image push -q localhost/made localhost:5000/first)
        quietly podman rmi -f $id; same $id $(podman pull -q --tls-verify=false $pinned)
        ours image push localhost/made localhost:5000/second 2>&1 | grep -o 'mounted.*\|sent$' | sort -u"#;
    check("podman", script, &["Loaded image: localhost/made:latest", "new", "mounted from first"]);
}

#[test]
fn a_password_is_that_of_docker_login() {
    let script = r#"htpasswd -Bbn user secret >htpasswd
        registry 5000 'auth: {htpasswd: {realm: test, path: htpasswd}}'; name=localhost:5000/box
        refused 'docker login localhost:5000' ours image push -q docker-archive:box.tar $name
        login localhost:5000; ours image push -q docker-archive:box.tar $name >/dev/null
        forget; ours image pull -q $name >/dev/null; ours image list | grep -c $name
        htpasswd -Bb htpasswd user other 2>/dev/null; refused 'with your login' ours image pull -q $name"#;
    check("docker", script, &["1"]);
}

#[test]
fn a_token_server_lets_anyone_pull_and_a_user_push() {
    let script = r#"certificate; background python3 $files/sources/servers.py tokens 5001
        registry 5000 'auth: {token: {realm: "http://localhost:5001/", service: s, issuer: i, rootcertbundle: server.crt}}'
        await curl -s localhost:5001
        refused '401 Unauthorized' ours image push -q docker-archive:box.tar localhost:5000/public
        login localhost:5000; ours image push -q docker-archive:box.tar localhost:5000/public >/dev/null
        ours image push docker-archive:box.tar localhost:5000/private 2>&1 | grep -o 'mounted.*'
        forget; ours image pull -q localhost:5000/private >/dev/null
        forget; rm home/.docker/config.json; ours image pull -q localhost:5000/public >/dev/null
        refused 'docker login' ours image pull -q localhost:5000/private"#;
    check("docker", script, &["mounted from public"]);
}

#[test]
fn tls_is_verified_and_needed_off_loopback() {
    let script = r#"certificate; ip address add 192.0.2.1/32 dev lo; echo 192.0.2.1 registry.test >>/etc/hosts
        tls='certificate: server.crt, key: server.key'
        registry 5000; registry 5001 '' "tls: {$tls}"; registry 5002 '' "tls: {$tls, clientcas: [ca.crt]}"
        push() { ours image push -q docker-archive:box.tar $1/box >/dev/null; }
        refused 'cannot reach https://registry.test:5000' push registry.test:5000
        refused UnknownIssuer push registry.test:5001
        SSL_CERT_FILE=ca.crt push registry.test:5001
        SSL_CERT_FILE=ca.crt push localhost:5001
        SSL_CERT_FILE=ca.crt refused 'not valid for name' push 192.0.2.1:5001

        own=home/.config/docker/certs.d/registry.test:5002; mkdir -p $own; cp ca.crt $own
        refused 'cannot reach' push registry.test:5002
        cp server.crt $own/client.cert; cp server.key $own/client.key; push registry.test:5002

        # Only the proxy knows this name.
        background python3 $files/sources/servers.py proxy 3128; await curl -s localhost:3128
        mkdir -p /etc/docker/certs.d/proxied.test:5001; cp ca.crt /etc/docker/certs.d/proxied.test:5001
        export HTTPS_PROXY=localhost:3128; forget; ours image pull -q proxied.test:5001/box >/dev/null
        NO_PROXY=.test refused 'cannot reach' ours image pull -q proxied.test:5001/box; echo done"#;
    check("nothing", script, &["done"]);
}
