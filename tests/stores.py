"""The folder store as its owner sees it, with the methods of rig.minio.Bucket."""


class Folder:
    def __init__(self, root):
        self.root = root
        self.settings = {}

    def put(self, key, content):
        (self.root / key).parent.mkdir(parents=True, exist_ok=True)
        (self.root / key).write_bytes(content)

    def get(self, key):
        return (self.root / key).read_bytes()

    def delete(self, key):
        (self.root / key).unlink()

    def stored(self):
        found = (
            str(path.relative_to(self.root)) for path in self.root.rglob("*") if path.is_file()
        )
        return {key for key in found if not key.startswith("towline/uploads/")}

    def unfinished(self):
        return len(list(self.root.glob("towline/uploads/*")))
