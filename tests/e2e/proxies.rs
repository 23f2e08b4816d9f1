//! The caller's proxy variables, against the proxy of `proxy.py`.

use crate::harness::*;
use crate::network::refusals;
use crate::secrets::{VALUE, with_api};

/// The script has `$LOGIN`, and `get FLAG... -- URL...`, which prints the first line of each reply.
fn with_proxy(scene: &Scene, script: &str) -> Outcome {
    scene.write("../proxy.py", include_str!("proxy.py"));
    scene.write("get", r#"for url; do curl -sf --cacert certificate.pem $url || echo failed; done"#);
    let prologue = r#"python3 ../proxy.py 2>../proxy.log; : >../proxied; LOGIN=me:pr%40xy-password-0123
        echo 10.1.1.1 proxy.test >>../hosts
        get() { flags=; while [ "$1" != -- ]; do flags="$flags $1"; shift; done; shift; cloison do $flags sh get "$@"; }
        set -f
        "#;
    with_api(scene, &format!("{prologue}{script}"))
}

seccomp_test!(
    allowed_hosts_go_through_the_proxy_and_no_others,
    ignore = "needs ip, curl and openssl",
    |scene| {
        let outcome = with_proxy(
            scene,
            r#"export https_proxy=http://$LOGIN@proxy.test:3128 HTTP_PROXY=$LOGIN@10.1.1.1:3128 no_proxy=.listed.test
        get --allow-host '*.test' -- https://other.test/page files.test/page files.test:8080/?q listed.test/page inside.test
        get --allow-host files.test -- other.test '-H Host:other.test files.test' 10.1.1.1:3128
        cloison do --allow-host files.test bash -c 'env | grep -ci proxy
            exec 3<>/dev/tcp/files.test/7; echo direct >&3; head -1 <&3'
        export https_proxy=me:wrong@10.1.1.1:3128 HTTP_PROXY=10.1.1.1:3128
        get --allow-host files.test -- https://files.test/ files.test
        cat ../proxied"#,
        );
        let wrong_login = "it answered 407 Proxy Authentication Required";
        let expected = [
            "refused to reach inside.test at 10.1.1.1:80, which is not a public address",
            "refused to look up other.test",
            "refused a request for other.test sent to 192.0.2.10:80",
            "refused to reach 10.1.1.1:3128, which is not a public address",
            &format!("cannot reach files.test:443 through the proxy in https_proxy: {wrong_login}"),
            &format!("cannot reach files.test:80 through the proxy in HTTP_PROXY: {wrong_login}"),
        ];
        let said: Vec<_> = refusals(&outcome).iter().filter_map(|line| line.split(';').next()).collect();
        assert_eq!(said, expected, "{outcome:#?}");
        let (page, failed) = (format!("proxied {}\n", "*".repeat(32)), "failed\n");
        let proxied = "CONNECT other.test:443\nGET http://files.test/page\nGET http://files.test:8080/?q\n\
                   CONNECT files.test:443\nGET http://files.test/";
        let (four, two) = (failed.repeat(4), failed.repeat(2));
        assert_eq!(outcome.output(), format!("hello\n{page}{page}hello\n{four}0\ndirect\n{two}{proxied}"));
    }
);

seccomp_test!(
    a_proxy_serves_a_host_that_cannot_resolve_names,
    ignore = "needs ip, curl and openssl",
    |scene| {
        let outcome = with_proxy(
            scene,
            r#"echo nameserver 127.0.0.1 >../resolv.conf
        export HTTPS_PROXY=https://$LOGIN@proxy.test:3129
        get --allow-host files.test:443 -- https://files.test/page files.test
        guest 'curl -sS -H "Authorization: $KEY" $U'
        cloison do --allow-host files.test bash -c 'exec 3<>/dev/tcp/files.test/7; echo echoed >&3; head -1 <&3'
        unset HTTPS_PROXY; export all_proxy=socks5h://$LOGIN@10.1.1.1
        get --network open -- files.test/page intranet
        all_proxy=ftp://$LOGIN@proxy.test get --network open -- files.test || echo $?
        cat ../proxied; seen | grep ^api"#,
        );
        assert!(
            matches!(refusals(&outcome)[..], [a, b] if a.contains("reach files.test:80") && b.contains("all_proxy is malformed")),
            "{outcome:#?}"
        );
        assert!(!outcome.stderr.contains("password"));
        let proxied =
            "CONNECT files.test:443\nCONNECT api.test:8443\nCONNECT files.test:7\nSOCKS files.test:80";
        let stars = "*".repeat(VALUE.len());
        let expected =
            format!("hello\nfailed\n{stars}\nechoed\nhello\nfailed\n125\n{proxied}\napi.test:8443 / {VALUE}");
        assert_eq!(outcome.output(), expected);
    }
);
