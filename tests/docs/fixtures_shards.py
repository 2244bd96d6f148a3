from tests.sources.shard_helpers import tar_bytes, write_records


def prepare(folder):
    image = next((folder / "photos").glob("*/*.jpg")).read_bytes()
    (folder / "records").mkdir()
    (folder / "shards").mkdir()
    for shard in range(2):
        records = [{"image": image, "label": i % 2} for i in range(4)]
        write_records(folder / "records" / f"train-{shard:05}-of-00002", records)
        members = [m for i in range(4) for m in [(f"{i}.jpg", image), (f"{i}.cls", b"%d" % i)]]
        (folder / "shards" / f"train-{shard:03}.tar").write_bytes(tar_bytes(members))
    scans = [{"png": image, "finding": i % 2, "patient": i // 2} for i in range(8)]
    write_records(folder / "scans.tfrecord", scans)
