install: hello
	install -D -m 4755 hello $(DESTDIR)/usr/local/bin/hello
	install -D libgreet.so.1 $(DESTDIR)/usr/local/lib/libgreet.so.1.0
	ln $(DESTDIR)/usr/local/bin/hello $(DESTDIR)/usr/local/bin/hi

hello: hello.o libgreet.so.1
	$(CC) -o $@ $^

libgreet.so.1: greet.c
	$(CC) -O2 -shared -fPIC -Wl,-soname,$@ -o $@ $<
