# A headless browser that runs a page's script, three times. Its own sandbox refuses root.
echo '<body><script>for (let i = 0; i < 2000; i++) document.body.appendChild(document.createElement("p")).append(i)</script>' >page.html
for i in 1 2 3; do
  chromium --headless --no-sandbox --disable-gpu --no-first-run --disable-background-networking --disable-component-update \
    --user-data-dir="profile$i" --dump-dom file:///workspace/page.html 2>/dev/null
done | grep -c '<p>1999</p>'
