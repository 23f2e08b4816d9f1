"""A secret's host that answers in every way that HTTP/1 allows, on port 8444, and (with `ask`) the client that checks.

The client runs with a placeholder, and must get what the server sent but for asterisks in place of the value.
"""

import contextlib, gzip, http.client, os, random, socket, ssl, struct, sys, threading, zlib

KEY = os.environ["KEY"].encode()
NOISE = random.Random(1).randbytes(300_000)
FILE = gzip.compress(NOISE, 9, mtime=7)
CHUNKED = b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n"


def chunk(data):
    return b"%x\r\n%s\r\n" % (len(data), data)


def sized(body, headers=b"", status=b"200 OK"):
    return b"HTTP/1.1 %s\r\n%sContent-Length: %d\r\n\r\n%s" % (status, headers, len(body), body)


def exact(key):
    """Replies that must arrive byte for byte."""
    return {
        "GET /close": b"HTTP/1.1 200 OK\r\nX-mIxEd: 1\r\n\r\n" + NOISE + key,
        "GET /old": b"HTTP/1.0 200 Fine " + key + b"\r\n\r\n" + key + NOISE,
        "GET /trailers": CHUNKED + b"\r\n" + chunk(key + b"\n") + b"0\r\nSum: " + key + b"\r\n\r\n",
        "GET /interim": b"HTTP/1.1 103 Early Hints\r\nLink: " + key + b"\r\n\r\n" + sized(b"late"),
        "HEAD /head": b"HTTP/1.1 200 OK\r\nContent-Encoding: gzip\r\nContent-Length: 9\r\n\r\n",
        "GET /cached": b"HTTP/1.1 304 Not Modified\r\nContent-Length: 9\r\n\r\n",
        "GET /file": sized(FILE, b"Content-Encoding: gzip\r\n"),
        "GET /range": sized(FILE[99:999], b"Content-Encoding: gzip\r\nContent-Range: bytes 99-998/*\r\n", b"206 Part"),
        "GET /mislabelled": sized(b"plain " + key, b"Content-Encoding: gzip\r\n"),
    }


def head(stream):
    return b"".join(iter(lambda: stream.readline() or sys.exit(), b"\r\n"))


def answer(client):
    stream = client.makefile("rb")
    request = head(stream)
    line = request.split(b" HTTP")[0].decode()
    assert KEY in request
    if line in exact(KEY):
        client.sendall(exact(KEY)[line])
    elif line == "POST /expect":
        client.sendall(b"HTTP/1.1 100 Continue\r\n\r\n")
        client.sendall(sized(stream.read(4)))
    elif line == "GET /late":
        client.sendall(sized(gzip.compress(NOISE + KEY), b"Content-Encoding: gzip\r\n"))
    elif line == "GET /download":
        client.sendall(CHUNKED + b"Content-Type: application/x-tar\r\nContent-Encoding: gzip\r\n\r\n" + chunk(FILE[:50_000]))
        stream.read(1)
        client.sendall(chunk(FILE[50_000:]) + chunk(b""))
    elif line == "GET /long":
        body = gzip.compress(NOISE + KEY + NOISE, mtime=7)
        client.sendall(sized(body, b"Content-Encoding: gzip\r\n")[: 50_000 - len(body)])
        stream.read(1)
        client.sendall(body[50_000:])
    elif line == "GET /window":
        # A frame of Zstandard that needs a window of 128 MiB, and its first block.
        block = (len(KEY) + 1 << 3).to_bytes(3, "little") + KEY + b"\n"
        client.sendall(CHUNKED + b"Content-Encoding: zstd\r\n\r\n" + chunk(b"\x28\xb5\x2f\xfd\0\x88" + block))
        stream.read(1)
    elif line == "GET /events":
        coder = zlib.compressobj(wbits=31)
        client.sendall(CHUNKED + b"Content-Encoding: gzip\r\n\r\n")
        client.sendall(chunk(coder.compress(b"data: 1\n\n") + coder.flush(zlib.Z_SYNC_FLUSH)))
        stream.read(1)
        client.sendall(chunk(coder.compress(KEY) + coder.flush()) + chunk(b""))
    elif line == "GET /reset":
        client.sendall(b"HTTP/1.0 200 OK\r\n\r\npart\n")
        stream.read(1)
        client.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    elif line == "GET /socket":
        assert b"deflate" not in request
        client.sendall(b"HTTP/1.1 101 OK\r\nUpgrade: websocket\r\nSec-WebSocket-Protocol: %s\r\n\r\n" % KEY)
        assert stream.read(8) == b"\x81\x82\0\0\0\0hi"
        client.sendall(b"\x01\x09" + KEY[:9] + b"\x89\0\x80%c%s" % (len(KEY) - 9, KEY[9:]))
        stream.read(1)
    stream.close()
    client.close()


def serve():
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain("../api.pem", "../key.pem")
    server = context.wrap_socket(socket.create_server(("192.0.2.10", 8444)), server_side=True)
    if os.fork():
        sys.exit()
    while True:
        threading.Thread(target=answer, args=server.accept()[:1]).start()


def ask(stars):
    context = ssl.create_default_context()

    def send(line, headers=b""):
        plain = socket.create_connection(("api.test", 8444))
        server = context.wrap_socket(plain, server_hostname="api.test", suppress_ragged_eofs=False)
        server.sendall(b"%s HTTP/1.1\r\nHost: api.test:8444\r\nKey: %s\r\n%s\r\n" % (line.encode(), KEY, headers))
        return server, server.makefile("rb")

    def parsed(server):
        reply = http.client.HTTPResponse(server)
        reply.begin()
        return reply

    for line, wanted in exact(stars).items():
        assert send(line)[1].read() == wanted, line
    server, stream = send("POST /expect", b"Expect: 100-continue\r\nContent-Length: 4\r\n")
    assert head(stream) == b"HTTP/1.1 100 Continue\r\n"
    server.sendall(b"body")
    assert stream.read() == sized(b"body")
    assert gzip.decompress(parsed(send("GET /late")[0]).read()) == NOISE + stars

    # The second byte makes the server go on. It is the body, so that it is passed on.
    server, decoder, text = send("GET /events", b"Content-Length: 1\r\n")[0], zlib.decompressobj(31), b""
    reply = parsed(server)
    while text != b"data: 1\n\n":
        text += decoder.decompress(reply.read1() or sys.exit("the events ended"))
    server.sendall(b"x")
    assert decoder.decompress(reply.read()) == stars and decoder.eof

    # A slow download keeps its bytes, and its start does not wait for its end.
    server = send("GET /download", b"Content-Length: 1\r\n")[0]
    reply = parsed(server)
    start = reply.read(30_000)
    server.sendall(b"x")
    assert start + reply.read() == FILE

    # One that turns out to hold the value fails before that, and arrives whole at the next attempt.
    for is_first in True, False:
        server, body = send("GET /long", b"Content-Length: 1\r\n")[0], b""
        reply = parsed(server)
        server.sendall(b"x")
        try:
            while piece := reply.read1():
                body += piece
            assert not is_first and gzip.decompress(body) == NOISE + stars + NOISE
        except (ConnectionResetError, ssl.SSLError):
            assert is_first and NOISE.startswith(zlib.decompressobj(31).decompress(body))

    # Replies that together need more memory than the gofer may have fail, and the rest go on.
    held, failures = [], 0
    for _ in range(12):
        held.append(send("GET /window", b"Content-Length: 1\r\n"))
        try:
            reply = parsed(held[-1][0])
            assert b"real-value" not in (reply.read1() or sys.exit("the reply ended"))
        except (ConnectionResetError, ssl.SSLError, http.client.HTTPException):
            failures += 1
    assert 0 < failures < 12, failures
    for server, _ in held:
        with contextlib.suppress(OSError):
            server.sendall(b"x")

    server, stream = send("GET /reset", b"Content-Length: 1\r\n")
    assert head(stream) and stream.readline() == b"part\n"
    server.sendall(b"x")
    try:
        sys.exit(f"a reset looked like an end: {stream.read()}")
    except (ConnectionResetError, ssl.SSLError):
        pass

    offers = b"Sec-WebSocket-Extensions: permessage-deflate\r\nSec-WebSocket-Protocol: chat, %s\r\n" % KEY
    server, stream = send("GET /socket", b"Connection: Upgrade\r\nUpgrade: websocket\r\n" + offers)
    assert head(stream).endswith(b"Protocol: %s\r\n" % KEY)
    server.sendall(b"\x81\x82\0\0\0\0hi")
    wanted = b"\x01\x09" + stars[:9] + b"\x89\0\x80%c%s" % (len(stars) - 9, stars[9:])
    assert stream.read(len(wanted)) == wanted
    print("all arrived")


ask(b"*" * int(sys.argv[2])) if sys.argv[1:2] == ["ask"] else serve()
