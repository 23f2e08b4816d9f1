//! The files that something on the host runs or reads as configuration without being told to, by their names.

/// Each kind's name in JSON, its description for the user, and its patterns.
pub const KINDS: [(&str, &str, &str); 7] = [
    ("ci", "CI workflow", CI),
    ("lockfile", "lockfile", LOCKFILES),
    ("install-script", "runs at install or build", BUILD),
    ("test-config", "run or obeyed by a test runner", TESTS),
    ("tool-config", "run or obeyed by a development tool", TOOLS),
    ("agent-instructions", "instructions for agents", AGENTS),
    ("host-hook", "run by a shell, an editor or git", HOOKS),
];

const CI: &str = "
    **/.github/workflows **/.github/actions **/.github/dependabot.y*ml action.yml action.yaml .gitlab-ci.yml
    *.gitlab-ci.yml .gitlab .circleci .buildkite .ci .forgejo .gitea .woodpecker* .travis.yml .drone.yml .cirrus.*
    .semaphore .teamcity .tekton .builds .build.yml Jenkinsfile* azure-pipelines*.yml bitbucket-pipelines.yml
    appveyor.yml .appveyor.yml buildspec.yml cloudbuild.y*ml codemagic.yaml .readthedocs.y*ml netlify.toml vercel.json
    renovate.json* .goreleaser.y*ml CODEOWNERS";

const LOCKFILES: &str = "
    *.lock *.lockb *.lockfile *-lock.json *-lock.yaml *-lock.yml *.lock.json *.lock.hcl npm-shrinkwrap.json go.sum
    go.work.sum pylock*.toml requirements*.txt requirements*.in **/requirements/*.txt constraints*.txt Package.resolved
    Manifest.toml cabal.project.freeze *.versions.toml verification-metadata.xml";

/// A paragraph each for make and similar tools; C; Rust and Go; Python; JavaScript; the JVM; .NET; other languages; and
/// packages and images.
const BUILD: &str = "
    [Mm]akefile [Mm]akefile.* GNUmakefile BSDmakefile *.mk *.mak *.make Kbuild [Jj]ustfile .justfile *.just
    [Tt]askfile*.y*ml *.ninja BUILD BUILD.* WORKSPACE WORKSPACE.* *.bazel *.bzl .bazelrc *.bazelrc .bazelversion
    .bazeliskrc BUCK .buckconfig pants.toml SConstruct SConscript wscript Earthfile Tiltfile Snakefile *.smk dodo.py
    build.sh bootstrap bootstrap.sh install.sh install.ps1 setup.sh preinstall* postinstall*

    configure configure.ac configure.in autogen.sh *.m4 CMakeLists.txt *.cmake CMake*Presets.json meson.build
    meson.options meson_options.txt *.wrap conanfile.* vcpkg*.json premake*.lua xmake.lua *.gn *.gni *.gyp *.gypi *.pro
    *.pri platformio.ini build.zig build.zig.zon

    Cargo.toml build.rs **/.cargo/config* rust-toolchain rust-toolchain.toml Cross.toml xtask go.mod go.work
    magefile.go magefiles

    setup.py setup.cfg pyproject.toml *.pth sitecustomize.py usercustomize.py hatch.toml hatch_build.py pdm.toml
    pdm_build.py poetry.toml uv.toml pixi.toml Pipfile pip.conf environment.y*ml pyvenv.cfg entry_points.txt

    package.json package.yaml .npmrc .yarnrc* **/.yarn/releases **/.yarn/plugins .pnp.* .pnpmfile.* pnpm-workspace.yaml
    bunfig.toml deno.json deno.jsonc [Gg]ulpfile.* [Gg]runtfile.* [Jj]akefile* turbo.json nx.json project.json lerna.json
    angular.json **/node_modules/.bin

    pom.xml .mvn mvnw mvnw.cmd *.gradle *.gradle.kts gradle.properties gradlew gradlew.bat **/gradle/wrapper buildSrc
    build-logic build.xml *.sbt **/project/*.scala .sbtopts .jvmopts build.sc *.mill project.clj deps.edn bb.edn build.clj

    *.csproj *.fsproj *.vbproj *.vcxproj *.proj *.sln *.slnx *.props *.targets Directory.Build.rsp global.json
    [Nn]u[Gg]et.[Cc]onfig dotnet-tools.json *.cake

    Gemfile gems.rb *.gemspec [Rr]akefile [Rr]akefile.rb *.rake extconf.rb **/.bundle/config composer.json artisan
    Build.PL cpanfile mix.exs rebar.config* *.cabal cabal.project* Setup.hs Setup.lhs stack.yaml dune dune-project *.opam
    Package.swift Package@swift*.swift Podfile *.podspec Fastfile *.pbxproj *.xcscheme *.xcconfig pubspec.yaml build.yaml
    *.rockspec *.nimble *.nims dub.json dub.sdl shard.yml Project.toml **/deps/build.jl Makevars* lakefile.*

    Dockerfile Dockerfile.* *.[Dd]ockerfile Containerfile* compose.y*ml compose.*.y*ml docker-compose*.y*ml
    docker-bake.* Vagrantfile Procfile Brewfile *.nix PKGBUILD APKBUILD *.ebuild **/debian/rules snapcraft.yaml";

const TESTS: &str = "
    conftest.py pytest.ini .pytest.ini pytest.toml .pytest.toml tox.ini tox.toml toxfile.py noxfile.py .coveragerc
    nose2.cfg unittest.cfg manage.py runtests.py
    jest.* vitest.* .mocharc* mocha.opts karma.conf.* playwright*.config.* cypress.config.* cypress.json wdio.conf.*
    ava.config.* .taprc .nycrc* .c8rc* jasmine.json setupTests.* global-setup.* global-teardown.* globalSetup.* __mocks__
    .rspec spec_helper.rb rails_helper.rb test_helper.* .simplecov Guardfile **/features/support cucumber.*
    phpunit*.xml* behat.yml* codeception.yml Pest.php **/tests/bootstrap.php
    nextest.toml testng.xml junit-platform.properties *.runsettings CTest*.cmake .busted .proverc setup_suite.bash
    testthat.R runtests.jl";

const TOOLS: &str = "
    *.config.js *.config.cjs *.config.mjs *.config.ts *.config.cts *.config.mts *.config.*.js *.config.*.ts *.conf.js
    .*rc.js .*rc.cjs .*rc.mjs .*rc.ts .babelrc* babel.config.json .eslintrc* .prettierrc* .stylelintrc* .postcssrc*
    .swcrc .lintstagedrc* .releaserc* .storybook nodemon.json tsconfig*.json
    .pylintrc pylintrc mypy.ini .mypy.ini .flake8 .pdbrc tasks.py fabfile.py **/docs/conf.py **/doc/conf.py
    **/source/conf.py mkdocs.yml book.toml ansible.cfg
    .rubocop.yml .irbrc .pryrc config.ru Dangerfile .php-cs-fixer*.php phpstan.neon* rector.php .iex.exs .formatter.exs
    .credo.exs **/config/config.exs .ghci .ocamlinit .Rprofile .Renviron .luacheckrc latexmkrc .latexmkrc .gdbinit
    .lldbinit .clangd .golangci.y*ml *.tf terragrunt.hcl Pulumi.yaml cdk.json serverless.y*ml skaffold.yaml";

const AGENTS: &str = "
    AGENTS.md CLAUDE.md CLAUDE.local.md GEMINI.md SKILL.md .claude .codex .gemini .cursor .cursorrules .windsurf*
    .clinerules .aider* .mcp.json copilot-instructions.md *.instructions.md";

const HOOKS: &str = "
    .envrc .envrc.* mise.toml .mise.toml mise.*.toml .mise.*.toml .mise .tool-versions .nvmrc .node-version
    .python-version .ruby-version .rvmrc .sdkmanrc devbox.json **/bin/activate **/bin/activate.*
    .vscode *.code-workspace .idea .run .zed .helix .devcontainer .devcontainer.json .gitpod.yml .exrc .nvim.lua .nvimrc
    .vimrc .lvimrc .lazy.lua .dir-locals*.el *.sublime-project
    .husky .huskyrc* .githooks .pre-commit-config.yaml .pre-commit-hooks.yaml lefthook*.y*ml .lefthook* .overcommit.yml
    .gitmodules .gitattributes .lfsconfig";
