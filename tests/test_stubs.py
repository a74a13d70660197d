from scripts.generate_stubs import ROOT, generate


def test_the_committed_stubs_are_current(tmp_path):
    def stubs(folder):
        return {path.name: path.read_text() for path in folder.glob("shoal/v1/*_pb2*")}

    generate(tmp_path)
    assert stubs(tmp_path)
    assert stubs(tmp_path) == stubs(ROOT / "client"), "run `make stubs`"
