//! Large real programs under `cloison do`. `.ci/applications` installs them and runs these tests.

#[macro_use]
#[path = "../harness/mod.rs"]
mod harness;

mod agents;
mod docker;
mod snapshots;

use harness::Scene;

/// Another user may be unable to reach the toolchain.
#[test]
fn cargo_builds_a_crate_with_a_build_script() {
    ["seccomp", "ptrace"].into_iter().for_each(|platform| Scene::as_self(platform, build_a_crate));
}

fn build_a_crate(scene: &Scene) {
    scene.make_directory("src");
    scene.write(
        "Cargo.toml",
        "[package]\nname = \"answer\"\nversion = \"0.1.0\"\nedition = \"2021\"\n[workspace]",
    );
    scene.write("build.rs", r#"fn main() { println!("cargo:rustc-env=ANSWER={}", 6 * 7) }"#);
    scene.write("src/main.rs", r#"fn main() { println!(env!("ANSWER")) }"#);
    let sysroot = std::process::Command::new("rustc").args(["--print", "sysroot"]).output().unwrap().stdout;
    let toolchain = format!("{}:/toolchain", String::from_utf8(sysroot).unwrap().trim());
    let path = "PATH=/toolchain/bin:/usr/bin";
    assert_eq!(
        scene.run(&["do", "--ro", &toolchain, "--env", path, "cargo", "run", "--offline"]).output(),
        "42"
    );
}

test!(go_test, |scene| {
    scene.write("go.mod", "module example\ngo 1.19");
    scene.write(
        "sum_test.go",
        r#"package example
        import "testing"
        func TestSum(t *testing.T) {
            parts, sum := make(chan int), 0
            for i := 1; i <= 100; i++ { go func(i int) { parts <- i }(i) }
            for i := 1; i <= 100; i++ { sum += <-parts }
            if sum != 5050 { t.Fatal(sum) }
        }"#,
    );
    assert!(scene.shell("go test -vet=off -v").contains("--- PASS: TestSum"));
});

test!(npm_test, |scene| {
    scene.write("package.json", r#"{"name": "example", "scripts": {"test": "node --test"}}"#);
    scene.write("sum.test.js", "require('node:test')('sum', () => require('node:assert').equal(1 + 1, 2))");
    assert!(scene.shell("npm test").contains("pass 1"));
});

test!(java, |scene| {
    scene.write(
        "Sum.java",
        r#"class Sum {
            public static void main(String[] none) throws Exception {
                try { none[0].length(); } catch (RuntimeException expected) { System.gc(); }
                int status = new ProcessBuilder("sh", "-c", "exit 3").start().waitFor();
                System.out.println(java.util.stream.IntStream.rangeClosed(1, 100).parallel().sum() + status);
            }
        }"#,
    );
    assert_eq!(scene.shell("javac Sum.java && java Sum"), "5053");
});

test!(python_multiprocessing, |scene| {
    scene.write(
        "pool.py",
        "import multiprocessing
if __name__ == '__main__':
    for method in 'fork', 'spawn', 'forkserver':
        with multiprocessing.get_context(method).Pool(3) as pool:
            print(sum(pool.map(abs, range(-100, 0))), end=' ')",
    );
    assert_eq!(scene.shell("python3 pool.py"), "5050 5050 5050");
});

test!(postgresql_answers_a_query, |scene| {
    let script = "PATH=$(echo /usr/lib/postgresql/*/bin):$PATH
        initdb --no-sync -A trust data >&2
        pg_ctl -D data -o '-k /tmp' -l log -w start >&2
        psql -h 127.0.0.1 -At postgres -c 'create table t as select generate_series(1, 100) n' -c 'select sum(n) from t'
        pg_ctl -D data -w stop >&2";
    assert_eq!(scene.run(&["do", "--user", "1000", "sh", "-ec", script]).output(), "SELECT 100\n5050");
});

test!(a_musl_program, |scene| {
    scene.write(
        "hello.c",
        r#"#include <pthread.h>
        #include <stdio.h>
        #include <stdlib.h>
        static void *greet(void *word) { return fputs(word, stdout), fflush(stdout), NULL; }
        int main(void) {
            pthread_t thread;
            return pthread_create(&thread, 0, greet, "hello ") || pthread_join(thread, 0) || system("echo musl");
        }"#,
    );
    let script = "musl-gcc hello.c && ./a.out && musl-gcc -static hello.c && ./a.out";
    assert_eq!(scene.shell(script), "hello musl\nhello musl");
});

test!(chromium_takes_a_screenshot_of_a_page_served_inside, |scene| {
    scene.write("index.html", "<body><script>document.body.style.background = 'rgb(18, 52, 86)'</script>");
    scene.write(
        "shoot.py",
        "import http.server, subprocess, threading, zlib
server = http.server.ThreadingHTTPServer(('127.0.0.1', 0), http.server.SimpleHTTPRequestHandler)
threading.Thread(target=server.serve_forever, daemon=True).start()
subprocess.run(['chromium', '--headless', '--disable-gpu', '--no-first-run', '--disable-background-networking',
    '--screenshot=page.png', f'http://127.0.0.1:{server.server_port}/'], check=True, stdout=2)
data = open('page.png', 'rb').read().split(b'IDAT', 1)[1]
print(zlib.decompressobj().decompress(data, 4)[1:].hex())",
    );
    // Chromium's own sandbox, which it refuses to run as root, stays on.
    assert_eq!(scene.run(&["do", "--user", "1000", "python3", "shoot.py"]).output(), "123456");
});
