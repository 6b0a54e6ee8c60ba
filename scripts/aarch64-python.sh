#!/bin/sh
# Unpacks Debian's aarch64 Python into a folder, where ./python runs it under qemu.
# Needs g++-aarch64-linux-gnu and qemu-user. Changes nothing outside the folder.
set -eu
mkdir -p "${1:?usage: aarch64-python.sh FOLDER}/apt/lists/partial"
cd "$1/apt"

arm() {
    "$@" -o APT::Architecture=arm64 -o APT::Architectures=arm64 -o Dir::Cache="$PWD" \
        -o Dir::State::Lists="$PWD/lists" -o Dir::State::Status=/dev/null
}
arm apt-get -qq update
python=$(arm apt-cache depends python3-minimal | grep -om1 'python3\.[0-9]*')
arm apt-get -qq download "$python-minimal" "lib$python-minimal" "lib$python-stdlib" \
    "lib$python-dev" libexpat1 libffi8 zlib1g
for package in *.deb; do dpkg-deb --extract "$package" ..; done
cd ..
rm -r apt
cp "usr/include/aarch64-linux-gnu/$python/pyconfig.h" "usr/include/$python/"

cat > python <<END
#!/bin/sh
root=\$(dirname "\$0")
exec qemu-aarch64 -L /usr/aarch64-linux-gnu -E PYTHONHOME="\$root/usr" \\
    -E LD_LIBRARY_PATH="\$root/lib/aarch64-linux-gnu:\$root/usr/lib/aarch64-linux-gnu" \\
    "\$root/usr/bin/$python" "\$@"
END
chmod +x python
