# Unpacking packages from local tarballs into the workspace.
echo '{}' >package.json
npm install --silent --offline --no-audit --no-fund --ignore-scripts /opt/packages/[a-e]*.tgz
find node_modules -type f | wc -l
