//! `--secret`, against a server in the network tests' world.

use crate::harness::*;
use crate::network::{in_world, refusals};

pub const VALUE: &str = "the-real-value-0123456789";

/// The script's `guest` runs a shell command with the secret `KEY` for api.test:8443.
pub fn with_api(scene: &Scene, script: &str) -> Outcome {
    scene.write("../api.py", include_str!("api.py"));
    let prologue = format!(
        r#"openssl req -x509 -key ../key.pem -subj /CN=api -CA certificate.pem -CAkey ../key.pem -out ../api.pem \
            -addext basicConstraints=CA:FALSE -addext subjectAltName=DNS:api.test,DNS:other.test,DNS:proxy.test
        python3 ../api.py >../api.log 2>&1
        export KEY={VALUE} SSL_CERT_FILE=$PWD/certificate.pem
        guest() {{ cloison do --secret KEY@api.test:8443 --allow-host other.test -e U=https://api.test:8443 sh -c "$1"; }}
        seen() {{ grep -v ^lookup ../seen | sed 's/cloison-secret-[0-9a-f]*/PLACEHOLDER/g; s/ $//'; }}
        "#
    );
    in_world(scene, &(prologue + script))
}

seccomp_test!(
    the_value_goes_in_headers_to_its_host_alone,
    ignore = "needs Node.js, ip, curl and openssl",
    |scene| {
        scene.write("get.py", "import os, urllib.request as r\nr.urlopen(r.Request(os.environ['U'] + '/python', headers={'Authorization': os.environ['KEY']}))");
        scene.write(
            "get.js",
            "fetch(process.env.U + '/node', {headers: {authorization: process.env.KEY}}).then(r => r.text())",
        );
        let outcome = with_api(
            scene,
            r#"guest '
        curl -sS -H "Authorization: Bearer $KEY" -d "$KEY" "$U/curl?$KEY" -i | grep -i -e echo -e ^bearer | tr -d "\r"
        python3 get.py; node get.js
        curl -sS -u "me:$KEY" $U/basic
        git -c "http.extraHeader=Authorization: $KEY" ls-remote $U/git >/dev/null 2>&1
        curl -sS -H "Authorization: $KEY" https://other.test:8443/other >/dev/null
        curl -sS -H "Authorization: $KEY" -H "Host: other.test" $U/fronted
        curl -sS -H "Authorization: $KEY" --compressed $U/gzip
        curl -sSN $U/stream | { head -c5; touch heard; cat; }'
        seen | grep -v /git/HEAD"#,
        );
        assert_eq!(refusals(&outcome).len(), 1, "{outcome:#?}");
        let (stars, login) = ("*".repeat(VALUE.len()), "bWU6dGhlLXJlYWwtdmFsdWUtMDEyMzQ1Njc4OQ==");
        let expected = format!(
        "Echo: Bearer {stars}\nBearer {stars}\nBasic {}==\ncloison: the request names another host
{stars}first-
api.test:8443 /curl?PLACEHOLDER Bearer {VALUE} PLACEHOLDER\napi.test:8443 /python {VALUE}\napi.test:8443 /node {VALUE}
api.test:8443 /basic Basic {login}\napi.test:8443 /git/info/refs?service=git-upload-pack {VALUE}
other.test:8443 /other PLACEHOLDER\napi.test:8443 /gzip {VALUE}\napi.test:8443 /stream -",
        "*".repeat(login.len() - 2)
    );
        assert_eq!(outcome.output(), expected);
    }
);

seccomp_test!(
    every_kind_of_reply_arrives_unchanged_but_for_the_value,
    ignore = "needs ip, curl and openssl",
    |scene| {
        scene.write("replies.py", include_str!("replies.py"));
        let script =
            "python3 replies.py; cloison do --secret KEY@api.test:8444 python3 replies.py ask ${#KEY}";
        assert_eq!(with_api(scene, script).output(), "all arrived");
    }
);

seccomp_test!(
    http2_carries_grpc_and_every_compression,
    ignore = "needs Node.js, ip, curl and openssl",
    |scene| {
        scene.write("http2.js", include_str!("http2.js"));
        let script = r#"node http2.js & await test -e ../listening
        cloison do --secret KEY@api.test:8445 -e N=${#KEY} sh -ec 'node http2.js ask $N
            curl -sS --compressed -H "Authorization: $KEY" "https://api.test:8445/{gzip,deflate,br,zstd}"'"#;
        let replies =
            ["gzip", "deflate", "br", "zstd"].map(|coding| format!("\n{coding} {}", "*".repeat(VALUE.len())));
        assert_eq!(with_api(scene, script).output(), format!("all arrived{}", replies.concat()));
    }
);

seccomp_test!(a_value_that_ordinary_data_could_have_is_refused, |scene| {
    for value in ["471", "hunter-2", "administrator", "123456789012345"] {
        let mut command = scene.cloison(&["do", "--secret", "PIN@a.test", "true"]);
        run(command.env("PIN", value)).assert_refused(125, "--secret PIN: the value is too short");
    }
});

seccomp_test!(the_systems_stores_have_the_authority, ignore = "needs ip, curl and openssl", |scene| {
    let outcome = with_api(
        scene,
        r#"guest 'env -i wget -qO- $U/wget; env -i curl -sS $U/bundle; env -i curl -sS --cacert certificate.pem --capath /etc/ssl/certs $U/hashed'
        # Other systems' layouts, with their absolute links.
        mkdir -p root/etc/pki/tls/certs root/etc/pki/ca-trust/source/anchors root/etc/ssl root/usr
        echo own >root/etc/pki/own.pem; ln -s /etc/pki/own.pem root/etc/pki/tls/certs/ca-bundle.crt
        echo own >root/etc/ssl/cert.pem; for link in bin lib lib64; do ln -s usr/$link root/$link; done
        cloison do --secret KEY@api.test --rootfs root --ro /usr sh -c \
            'cd /etc; cat pki/own.pem ssl/cert.pem pki/ca-trust/source/anchors/* | grep -o -e ^own -e BEGIN | xargs'
        cat root/etc/pki/own.pem; ls root/etc/pki/ca-trust/source/anchors"#,
    );
    assert_eq!(outcome.output(), "-\n-\n-\nown BEGIN own BEGIN BEGIN\nown");
});

#[test]
#[ignore = "needs Java, and .ci/applications runs it"]
fn java_trusts_the_sandbox() {
    const CLIENT: &str = r#"import java.net.http.*;
        class Get { public static void main(String[] arguments) throws Exception {
            var request = HttpRequest.newBuilder(java.net.URI.create(System.getenv("U") + "/java"));
            request.header("Authorization", System.getenv("KEY"));
            HttpClient.newHttpClient().send(request.build(), HttpResponse.BodyHandlers.discarding());
        } }"#;
    Scene::for_each_caller("seccomp", |scene| {
        scene.write("Get.java", CLIENT);
        let script = "guest 'java Get.java && java -Djavax.net.ssl.trustStore=/run/cloison/cacerts \
                      -Djavax.net.ssl.trustStorePassword=changeit Get.java'; seen | uniq -c | xargs";
        assert_eq!(with_api(scene, script).output(), format!("2 api.test:8443 /java {VALUE}"));
    });
}

#[test]
#[ignore = "needs Go, and .ci/applications runs it"]
fn go_trusts_the_sandbox() {
    const CLIENT: &str = r#"package main
        import ("net/http"; "os")
        func main() {
            request, _ := http.NewRequest("GET", os.Getenv("U") + "/go", nil)
            request.Header.Set("Authorization", os.Getenv("KEY"))
            if _, failure := http.DefaultClient.Do(request); failure != nil { panic(failure) }
        }"#;
    let place = tempfile::tempdir().unwrap();
    std::fs::write(place.path().join("get.go"), CLIENT).unwrap();
    let mut build = std::process::Command::new("go");
    build.args(["build", "get.go"]).current_dir(&place).env("CGO_ENABLED", "0");
    assert!(build.status().unwrap().success());
    static PROGRAM: std::sync::OnceLock<Vec<u8>> = std::sync::OnceLock::new();
    PROGRAM.get_or_init(|| std::fs::read(place.path().join("get")).unwrap());
    Scene::for_each_caller("seccomp", |scene| {
        scene.write_program("get", PROGRAM.get().unwrap());
        assert_eq!(with_api(scene, "guest ./get; seen").output(), format!("api.test:8443 /go {VALUE}"));
    });
}

seccomp_test!(
    a_server_that_the_host_does_not_trust_gets_nothing,
    ignore = "needs ip, curl and openssl",
    |scene| {
        let outcome = with_api(
            scene,
            r#"
        openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=else -keyout ../else.key -out ../else.pem 2>/dev/null
        cloison do --secret KEY@wrong.test:8443 sh -c 'curl -sk -H "Authorization: $KEY" https://wrong.test:8443' || echo failed
        SSL_CERT_FILE=$PWD/../else.pem; guest 'curl -sk -H "Authorization: $KEY" $U' || echo failed; seen"#,
        );
        assert!(
            matches!(refusals(&outcome)[..], [a, b] if a.contains("not valid for") && b.contains("UnknownIssuer")),
            "{outcome:#?}"
        );
        assert_eq!(outcome.output(), "failed\nfailed");
        scene.run(&["do", "--secret", "UNSET@a.test", "true"]).assert_refused(125, "no such variable");
        scene.run(&["do", "--secret", "A@a.test", "-e", "A", "true"]).assert_refused(125, "both a secret");
    }
);

test!(
    only_the_network_gofer_has_the_value_or_a_proxys_password_in_memory,
    ignore = "needs ip, curl and openssl",
    |scene| {
        scene.write("../search.py", r#"import os, sys
def holds(pid):
    with open(f"/proc/{pid}/mem", "rb", 0) as memory:
        for line in open(f"/proc/{pid}/maps"):
            span, rights, *_, name = line.split()
            start, end = (int(it, 16) for it in span.split("-"))
            if rights[:2] == "rw" and os.environb[b"KEY"][4:14] in os.pread(memory.fileno(), end - start, start):
                return True
    return False
def below(parent):
    pids = [it for it in os.listdir("/proc") if it.isdigit()]
    return [it for it in pids if open(f"/proc/{it}/stat").read().rsplit(")")[-1].split()[1] == parent]
own = os.readlink("/proc/self/ns/net")
for pid in below(sys.argv[1]):
    role = "network" if os.readlink(f"/proc/{pid}/ns/net") == own else "sentry" if below(pid) else "files"
    print(role, any(map(holds, [pid, *below(pid)])))"#);
        let outcome = with_api(
            scene,
            r#"
        git init -q
        HTTP_PROXY=me:$KEY@10.1.1.1 "$BINARY" --platform $PLATFORM --debug do --secret KEY@api.test:8443 sh -c \
            'curl -sS -H "Authorization: $KEY" https://api.test:8443 >reply; touch done; exec sleep 60' &
        await test -e done; python3 ../search.py $! | sort; seen"#,
        );
        assert!(!outcome.stderr.contains(VALUE));
        assert_eq!(
            outcome.output(),
            format!("files False\nnetwork True\nsentry False\napi.test:8443 / {VALUE}")
        );
    }
);
