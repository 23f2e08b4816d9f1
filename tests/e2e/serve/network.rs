//! A request's network rules, among the servers of the network tests' world.

use super::*;
use crate::secrets::with_api;

/// `new` makes a sandbox, `put` replaces its rules, and `get` runs curl in it.
const FUNCTIONS: &str = r#"
serve() {
    "$BINARY" --platform "$PLATFORM" --root ../state serve --template test "$@" >../variables 2>../serve.log &
    await grep KEY ../variables; . ../variables
}
api() { curl -sS -H "X-API-Key: $E2B_API_KEY" -X "$1" "$E2B_API_URL$2" -d "$3"; }
new() { id=$(api POST /v2/sandboxes "$1" | sed 's/^{"sandboxID":"\([a-z0-9]*\)".*/\1/'); }
put() { api PUT "/sandboxes/$id/network" "$1"; }
get() { cloison exec "$id" curl -s "$@" 2>/dev/null || echo refused; }
"#;

fn in_served_world(scene: &Scene, script: &str) -> String {
    store_image(scene, [programs::layer(&["curl"])]);
    with_api(scene, &format!("{FUNCTIONS}{script}")).output()
}

seccomp_test!(rules_narrow_an_open_network, ignore = "needs ip, curl and openssl", |scene| {
    let script = r#"serve --network open --listen 0.0.0.0:49980 --insecure
        new '{"network": {"denyOut": ["0.0.0.0/0"], "allowOut": ["files.test", "inside.test"]}}'
        get files.test/page; get other.test/page; get 192.0.2.10/page; get -H 'Host: other.test' files.test/page
        get inside.test/page
        echo open; put '{}'; get other.test/page; get 10.1.1.1/page; get 192.0.2.10:49980/health
        echo address; put '{"denyOut": ["192.0.2.0/24"]}'; get other.test/page
        put '{"denyOut": ["192.0.2.0/24"], "allowOut": ["192.0.2.10"]}'; get other.test/page; get 192.0.2.10:49980/health
        echo resumed; put '{"allow_internet_access": false}'
        api POST /sandboxes/$id/pause; api POST /sandboxes/$id/connect >/dev/null; get 192.0.2.10/page
        grep -c '"event":"filter"' ~/.local/share/cloison/serve/audit/$id.jsonl
        echo restarted; put '{}'; kill $!; wait $! || true; : >../variables; serve --listen 0.0.0.0:49980 --insecure
        get other.test/page; get 192.0.2.10:49980/health"#;
    let expected = "hello refused refused refused refused open hello refused refused \
        address refused hello refused resumed refused 4 restarted hello refused";
    assert_eq!(in_served_world(scene, script).replace('\n', " "), expected);
});

seccomp_test!(headers_are_set_and_allow_nothing, ignore = "needs ip, curl and openssl", |scene| {
    let script = r#"serve --allow-host api.test:8443 --allow-host other.test
        rules() { echo '"rules": {"api.test:8443": [{"transform": {"headers": {"Authorization": "'$1'"}}}]}'; }
        U=https://api.test:8443
        new "{\"network\": {$(rules first-value)}}"; get -H 'Authorization: own' $U; get files.test/page
        put "{$(rules second-value)}"; get $U
        api POST /sandboxes/$id/pause; grep -rl second-value ~/.local/share/cloison/snapshots || true
        api POST /sandboxes/$id/connect >/dev/null; get $U
        put "{$(rules second-value), \"denyOut\": [\"0.0.0.0/0\"], \"allowOut\": [\"other.test\"]}"
        get other.test/page; get --connect-to api.test:8443:other.test:8443 $U
        put '{}'; get $U
        put '{"rules": {"other.test": []}}'; echo
        grep -l -e -value ../serve.log ~/.local/share/cloison/serve/audit/* || true"#;
    let refusal = r#"{"code":400,"message":"headers can be set for other.test:443 only if the sandbox starts with it"}"#;
    let expected = format!("first-value refused second-value second-value hello refused - {refusal}");
    assert_eq!(in_served_world(scene, script).replace('\n', " "), expected);
});
