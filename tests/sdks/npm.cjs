// npm's `e2b`. test_npm.py runs this.

const assert = require("node:assert/strict");
const { randomBytes } = require("node:crypto");
const fs = require("node:fs");
const os = require("node:os");
const test = require("node:test");
const { Sandbox, Template } = require("e2b");

async function create(context, ...options) {
  const sandbox = await Sandbox.create(...options);
  context.after(() => sandbox.kill());
  return sandbox;
}

test("lifetime", async (context) => {
  const sandbox = await create(context, { metadata: { sdk: "npm" }, envs: { NAME: "value" } });
  const listed = await Sandbox.list({ query: { metadata: { sdk: "npm" } } }).nextItems();
  assert.deepEqual(listed.map((it) => it.sandboxId), [sandbox.sandboxId]);
  const connected = await Sandbox.connect(sandbox.sandboxId);
  assert.equal((await connected.commands.run("echo $NAME")).stdout, "value\n");
  await assert.rejects(sandbox.commands.run("exit 3"), { exitCode: 3 });
  await sandbox.kill();
  assert.equal(await sandbox.isRunning(), false);
});

test("a command lasts through a pause", async (context) => {
  const sandbox = await create(context);
  const first = await sandbox.commands.run("head -n 2 | tac", { background: true, stdin: true });
  await sandbox.commands.sendStdin(first.pid, "a\n");
  await first.disconnect();
  await sandbox.pause();
  await sandbox.connect();
  const again = await sandbox.commands.connect(first.pid);
  await sandbox.commands.sendStdin(first.pid, "b\n");
  assert.equal((await again.wait()).stdout, "b\na\n");
});

test("terminal", async (context) => {
  const [sandbox, output] = [await create(context), []];
  const terminal = await sandbox.pty.create({ rows: 30, cols: 100, onData: (data) => output.push(data) });
  await sandbox.pty.sendInput(terminal.pid, Buffer.from("stty size; exit\n"));
  await terminal.wait();
  assert.match(Buffer.concat(output).toString(), /30 100/);
});

test("files", async (context) => {
  const [sandbox, data] = [await create(context), randomBytes(1 << 20)];
  let notify;
  const event = new Promise((resolve) => (notify = resolve));
  const watch = await sandbox.files.watchDir("/tmp", notify);
  await sandbox.files.write([{ path: "/tmp/a", data: new Blob([data]) }, { path: "b/c", data: "text" }]);
  assert.equal((await event).name, "a");
  await watch.stop();
  assert.ok(data.equals(await sandbox.files.read("/tmp/a", { format: "bytes" })));
  assert.equal(await (await fetch(await sandbox.downloadUrl("b/c"))).text(), "text");
});

test("a template", async (context) => {
  const directory = fs.mkdtempSync(`${os.tmpdir()}/context-`);
  context.after(() => fs.rmSync(directory, { recursive: true }));
  fs.writeFileSync(`${directory}/a`, "copied");
  await Template.build(Template({ fileContextPath: directory }).fromTemplate("base").copy("a", "b").runCmd("mv b c"), "npm");
  assert.equal(await (await create(context, "npm")).files.read("c"), "copied");
});
