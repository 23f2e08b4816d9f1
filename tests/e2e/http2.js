// A secret's host that speaks HTTP/2 and gRPC's framing on port 8445, and (with `ask`) the client that checks.

const assert = require('assert'), fs = require('fs'), http2 = require('http2'), zlib = require('zlib');
const { once } = require('events');
const KEY = process.env.KEY, GRPC = { 'content-type': 'application/grpc' };
const CODERS = { gzip: zlib.gzipSync, deflate: zlib.deflateSync, br: zlib.brotliCompressSync,
                 zstd: input => require('child_process').execFileSync('zstd', ['-c'], { input }) };

function message(flags, data) {
  const prefix = Buffer.from([flags, 0, 0, 0, 0]);
  prefix.writeUInt32BE(data.length, 1);
  return Buffer.concat([prefix, Buffer.from(data)]);
}

function serve() {
  const files = { key: fs.readFileSync('../key.pem'), cert: fs.readFileSync('../api.pem') };
  const server = http2.createSecureServer(files).on('stream', (stream, headers) => {
    const path = headers[':path'].slice(1);
    stream.on('error', () => {});
    if (headers.authorization != KEY) return stream.respond({ ':status': 401 }, { endStream: true });
    if (path in CODERS) {
      stream.respond({ 'content-encoding': path });
      stream.end(CODERS[path](`${path} ${KEY}\n`));
    } else if (path == 'failure') {
      stream.respond({ ...GRPC, 'grpc-status': 7, 'grpc-message': KEY }, { endStream: true });
    } else if (path == 'echo') {
      stream.additionalHeaders({ ':status': 103 });
      stream.respond();
      stream.pipe(stream);
    } else if (path == 'count') {
      stream.respond();
      stream.toArray().then(parts => stream.end(`counted ${Buffer.concat(parts).length}`), () => {});
    } else if (path == 'cancel') {
      stream.respond();
      stream.on('close', () => fs.writeFileSync('cancelled', `${stream.rstCode}`));
    } else {
      stream.respond({ ...GRPC, 'grpc-encoding': 'gzip' }, { waitForTrailers: true });
      stream.on('data', ([flags]) => stream.write(message(flags, flags ? zlib.gzipSync(KEY) : KEY)));
      stream.on('end', () => stream.end());
      stream.on('wantTrailers', () => stream.sendTrailers({ 'grpc-status': 0, echo: KEY }));
    }
  });
  server.listen(8445, '192.0.2.10', () => fs.writeFileSync('../listening', ''));
}

// Each message in a frame of its own, and all at once, which node's own client would not do.
async function sendSmallFrames(count) {
  const frame = (type, flags, id, data) => Buffer.from([0, 0, data.length, type, flags, 0, 0, 0, id, ...data]);
  const fields = { ':method': 'POST', ':scheme': 'https', ':authority': 'api.test:8445', ':path': '/count', authorization: KEY };
  const literal = text => [text.length, ...Buffer.from(text)];
  const headers = Object.entries(fields).flatMap(field => [0, ...field.flatMap(literal)]);
  const socket = require('tls').connect(8445, 'api.test', { servername: 'api.test', ALPNProtocols: ['h2'] });
  socket.write(Buffer.concat([Buffer.from('PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n'), frame(4, 0, 0, []), frame(1, 4, 1, headers),
                              ...Array(count).fill(frame(0, 0, 1, message(0, ''))), frame(0, 1, 1, [])]));
  let heard = '';
  for await (const piece of socket) if ((heard += piece).includes(`counted ${5 * count}`)) return;
  assert.fail(`small frames ended the connection: ${JSON.stringify(heard)}`);
}

async function ask(stars) {
  await sendSmallFrames(4000);
  const session = http2.connect('https://api.test:8445');
  const call = (path, more) => session.request({ ':path': path, ':method': 'POST', authorization: KEY, ...more });
  const chat = call('/chat', { ...GRPC, te: 'trailers' }), trailers = once(chat, 'trailers');
  for (const flags of [0, 1]) {
    chat.write(message(flags, 'ping'));
    const [got] = await once(chat, 'data'), data = got.subarray(5);
    assert.deepEqual(got, message(flags, data));
    assert.equal(flags ? zlib.gunzipSync(data) : data, stars);
  }
  chat.end();
  assert.equal((await trailers)[0].echo, stars);

  const [headers, flags] = await once(call('/failure').resume().end(), 'response');
  assert(headers['grpc-message'] == stars && flags & http2.constants.NGHTTP2_FLAG_END_STREAM);
  assert.equal((await once(call('/echo', { ':authority': 'other.test' }).resume().end(), 'response'))[0][':status'], 421);

  const large = require('crypto').randomBytes(1_500_000);
  await Promise.all([1, 2].map(async () => {
    const echo = call('/echo').end(large);
    assert.equal((await once(echo, 'headers'))[0][':status'], 103);
    assert(Buffer.concat(await echo.toArray()).equals(large));
  }));

  const cancelled = call('/cancel');
  await once(cancelled, 'response');
  cancelled.close(http2.constants.NGHTTP2_CANCEL);
  while (!fs.existsSync('cancelled')) await new Promise(resolve => setTimeout(resolve, 20));
  session.destroy();
  console.log('all arrived');
}

process.argv[2] == 'ask' ? ask('*'.repeat(process.argv[3])) : serve();
