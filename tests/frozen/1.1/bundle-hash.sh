# Prints the hash of the bundle that is the current directory.
find . ! -type d | cut -c3- | LC_ALL=C sort | while IFS= read -r path; do
    if [ -L "$path" ]; then kind=link sum=$(readlink -n "$path" | sha256sum)
    else kind=file sum=$(sha256sum < "$path"); fi
    printf '%s %.64s %s\0' "$kind" "$sum" "$path"
done | sha256sum
