//! Real programs give their usual results while they are saved, killed and restored at random moments.

use crate::harness::Scene;
use std::path::Path;
use std::time::Duration;

/// Each test runs its script again until it has had so many restores.
const RESTORES: u32 = 100;

fn check(scene: &Scene, script: &str, longest_ms: u64, is_usual: impl Fn(&str) -> bool) {
    let mut total = 0;
    while total < RESTORES {
        let (outcome, count) =
            scene.run_with_restores(&["--user", "1000"], script, Duration::from_millis(longest_ms));
        let output = outcome.output();
        assert!(is_usual(&output) && count > 0, "{output}");
        total += count;
    }
}

fn copy_conformance_suite(scene: &Scene) {
    let sources = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/conformance");
    for entry in std::fs::read_dir(sources).unwrap().map(Result::unwrap) {
        scene.write(entry.file_name().to_str().unwrap(), std::fs::read(entry.path()).unwrap());
    }
}

test!(the_conformance_suite, |scene| {
    copy_conformance_suite(scene);
    scene.build("conformance", "-static *.c -lm", &[&scene.workspace]);
    let script = "/in/conformance --expected-failures /in/expected-failures.txt || [ $? = 77 ]";
    check(scene, script, 60, |output| output.contains(" passed, 0 failed"));
});

test!(cpythons_asyncio_tests, |scene| {
    let script = "/usr/bin/python3 -m test -j2 test_asyncio";
    check(scene, script, 400, |output| output.ends_with("SUCCESS"));
});

test!(a_parallel_make, |scene| {
    copy_conformance_suite(scene);
    scene.write("Makefile", "CFLAGS = -O1\nall: $(patsubst %.c,%.o,$(wildcard *.c))\n\t$(CC) -o $@ $^ -lm\n");
    let script = "mkdir build; cd build; cp /in/*.[ch] /in/Makefile .; make -sj4 2>/dev/null; sha256sum all";
    let usual = scene.host_shell(&script.replace("/in/", "../")).output();
    check(scene, script, 100, |output| output == usual);
});

test!(postgresql_under_pgbench, |scene| {
    let script = "PATH=$(echo /usr/lib/postgresql/*/bin):$PATH; export PGHOST=127.0.0.1 PGDATABASE=postgres
        { initdb -A trust data; pg_ctl -D data -o '-k /tmp' -l log -w start; pgbench -i; } >/dev/null 2>&1
        pgbench -c 4 -j 2 -t 2000 2>&1 | grep -o 'processed: .*'
        psql -At -c 'select count(*), sum(delta) = (select sum(abalance) from pgbench_accounts) from pgbench_history'
        pg_ctl -D data -w stop >/dev/null; pg_checksums -e data >/dev/null 2>&1; ! grep -E 'ERROR|FATAL|PANIC' log";
    check(scene, script, 150, |output| output == "processed: 8000/8000\n8000|t");
});

test!(a_node_server_with_open_connections, |scene| {
    scene.write(
        "server.js",
        "let connections = 0
        const server = require('http').createServer((request, reply) =>
            request.url == '/count' ? reply.end(`${connections}`) : request.pipe(reply))
        server.keepAliveTimeout = 0
        server.on('connection', () => connections++).listen(8000, '127.0.0.1', () => console.log())",
    );
    scene.write(
        "client.js",
        "const http = require('http'), crypto = require('crypto')
        const agent = new http.Agent({keepAlive: true, maxSockets: 8})
        const post = (path, body) => new Promise(done => http.request(
            {host: '127.0.0.1', port: 8000, method: 'POST', path, agent},
            async reply => done(Buffer.concat(await reply.toArray()))).end(body))
        let same = 0
        Promise.all(Array.from({length: 8}, async () => {
            for (let round = 0; round < 500; round++) {
                const body = crypto.randomBytes(crypto.randomInt(1, 200000))
                if (body.equals(await post('/', body))) same++
            }
        })).then(async () => { console.log(same, `${await post('/count')}`); agent.destroy() })",
    );
    let script = "mkfifo ready; node /in/server.js >ready & read line <ready; node /in/client.js; kill $!";
    check(scene, script, 100, |output| output == "4000 8");
});

test!(a_go_program, |scene| {
    scene.write(
        "main.go",
        r#"package main
        import ("crypto/sha256"; "fmt"; "io"; "net"; "time")
        func must[T any](value T, err error) T { if err != nil { panic(err) }; return value }
        func main() {
            listener, sums := must(net.Listen("tcp", "127.0.0.1:0")), make([]chan [32]byte, 16)
            go func() { for { peer := must(listener.Accept()); go io.Copy(peer, peer) } }()
            for index := range sums {
                sums[index] = make(chan [32]byte)
                go func(sum [32]byte, result chan [32]byte) {
                    peer, kept, last := must(net.Dial("tcp", listener.Addr().String())), make([][]byte, 64), time.Now()
                    for round := 0; round < 1500; round++ {
                        must(peer.Write(sum[:]))
                        kept[round%64] = make([]byte, 1<<16)
                        must(io.ReadFull(peer, kept[round%64][:32]))
                        sum = sha256.Sum256(append(kept[round%64], kept[(round+1)%64]...))
                        time.Sleep(100 * time.Microsecond)
                        if now := time.Now(); now.Before(last) { panic("time went back") } else { last = now }
                    }
                    result <- sum
                }([32]byte{byte(index)}, sums[index])
            }
            for _, sum := range sums { fmt.Printf("%x\n", <-sum) }
        }"#,
    );
    let usual = scene.host_shell("go build main.go; ./main").output();
    check(scene, "/in/main", 60, |output| output == usual);
});
