//! Making, finding and ending sandboxes.

use super::*;

seccomp_test!(a_sandbox_runs_until_it_is_killed, |scene| {
    let server = Server::start(scene, &[]);
    let sandbox = server.create(json!({}));
    let health = || send(server.request_in(&sandbox, 49983, "GET", "/health"), "");
    health().expect(204);
    server.call("DELETE", &sandbox.path(""), Value::Null).expect(204);
    health().assert_error(502, "was not found");
    server.call("DELETE", &sandbox.path(""), Value::Null).expect(404);
});
